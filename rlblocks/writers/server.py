"""The owner's threads: one that waits for writers, and one for each that has come."""

import threading
from multiprocessing import AuthenticationError
from multiprocessing.util import Finalize
from typing import Any

from rlblocks.writers.channel import Channel, Listener, no_fork
from rlblocks.writers.receiver import Receiver
from rlblocks.writers.target import BufferGoneError, Target

_EXIT_WAIT_SECONDS = 5.0

_servers: dict[int, "Server"] = {}  # by the id of the buffer, which need not be hashable


def serve(buffer: Any, merges: bool) -> "Server":
    """Serves `buffer` from now on. In a forked process, the parent's server still counts."""
    with no_fork:
        server = _servers.get(id(buffer))
        if server is not None and server.target.buffer() is buffer:
            return server
        server = _servers[id(buffer)] = Server(buffer, merges)
    # Outside the lock: this waits for the thread, which may first collect and close an old writer.
    threading.Thread(target=server._accept, name="rlblocks-writers", daemon=True).start()
    return server


class Server:
    """Runs until its buffer is collected or its process ends."""

    def __init__(self, buffer: Any, merges: bool) -> None:
        self.target, self._key = Target(buffer, merges), id(buffer)
        self._listener = Listener()
        self.address = self._listener.address
        self._threads: dict[Channel, threading.Thread] = {}
        # multiprocessing runs these before it waits for its children, which may be waiting for us.
        Finalize(buffer, self._stop, exitpriority=1)
        self._at_exit = Finalize(None, self._join, exitpriority=0)

    def _accept(self) -> None:
        try:
            for channel in self._listener:
                earlier = self._threads.copy()
                thread = threading.Thread(
                    target=self._serve, args=(channel, earlier), name="rlblocks-writer", daemon=True
                )
                self._threads[channel] = thread
                thread.start()
        finally:
            if self.target.buffer() is None:
                self._at_exit.cancel()

    def _serve(self, channel: Channel, earlier: dict[Channel, threading.Thread]) -> None:
        try:
            channel.authenticate(self.address)
            while earlier:  # a dead collector's last rows go before those of its replacement
                other, thread = earlier.popitem()
                if other.is_hung_up():
                    thread.join()
            if not self.target.stopped:
                Receiver(channel, self.target).run()
        except (ConnectionError, AuthenticationError, BufferGoneError):
            pass  # the writer learns of it as the connection closes
        finally:
            channel.close()
            del self._threads[channel]

    def _stop(self) -> None:
        """Only signals: the garbage collector may call it in any thread, under any lock."""
        self.target.stopped = True
        if _servers.get(self._key) is self:
            del _servers[self._key]
        self._listener.stop()
        for channel in self._threads.copy():
            channel.interrupt()

    def _join(self) -> None:
        # A daemon thread that is inside torch when the interpreter goes aborts the process.
        for thread in self._threads.copy().values():
            if thread.is_alive():
                thread.join(_EXIT_WAIT_SECONDS)
