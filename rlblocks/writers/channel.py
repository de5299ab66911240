"""Messages over a Unix socket. Its closing is how each side learns of the other's death."""

import contextlib
import errno
import logging
import os
import pickle
import secrets
import select
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from multiprocessing.util import get_temp_dir
from typing import Any, NamedTuple

_CHUNK = 2**16


class Address(NamedTuple):
    """Where an owner listens, and the secret that both sides prove before they unpickle."""

    name: str
    secret: bytes
    pid: int


# A forked process must not keep these open, or it would hide its parent's death from the peer.
_open: weakref.WeakSet[Any] = weakref.WeakSet()
no_fork = threading.RLock()


def _close_inherited() -> None:
    no_fork.release()
    for inherited in list(_open):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_close_inherited
    )


def _prepared(new: socket.socket) -> socket.socket:
    new.setblocking(True)  # whatever the default timeout is
    new.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
    return new


class Listener:
    """The socket at which an owner waits for writers.

    Unlike multiprocessing's, another thread can stop it, and no fork comes between an accepted
    socket and its place in `_open`.
    """

    def __init__(self) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise NotImplementedError("writers need Unix sockets; here, use rlblocks.distributed")
        name = f"rlblocks-{secrets.token_hex(8)}"
        # Linux has names that are no files, so that even a killed owner leaves nothing.
        name = f"\0{name}" if sys.platform == "linux" else os.path.join(get_temp_dir(), name)
        self.address = Address(name, secrets.token_bytes(32), os.getpid())
        self._socket, self._stopped = socket.socket(socket.AF_UNIX), False
        _open.add(self._socket)
        self._socket.bind(name)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)

    def __iter__(self) -> Iterator["Channel"]:
        """Yields a channel for each process that connects, until `stop`."""
        with self._socket:
            while not self._stopped:
                # With a time limit, as only Linux ends the wait at a shutdown.
                if wait([self._socket], 1) and not self._stopped:
                    try:
                        with no_fork:
                            channel = Channel(_prepared(self._socket.accept()[0]))
                        yield channel
                    except (BlockingIOError, ConnectionError):  # it has gone again
                        pass
                    except OSError as error:  # such as too many open files
                        logging.getLogger("rlblocks").warning("a writer has to wait: %s", error)
                        time.sleep(1)

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Channel(Connection):
    """One end of a connection. Raises `ConnectionError` once the other end is closed."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._ahead = connected, memoryview(b"")
        super().__init__(os.dup(connected.fileno()))
        _open.add(self)

    @classmethod
    def connect(cls, address: Address) -> "Channel":
        with no_fork:
            channel = cls(_prepared(socket.socket(socket.AF_UNIX)))
        try:
            channel._socket.connect(address.name)
            answer_challenge(channel, address.secret)
            deliver_challenge(channel, address.secret)
        except BaseException:
            channel.close()
            raise
        return channel

    def authenticate(self, address: Address) -> None:
        """The owner's half of `connect`."""
        deliver_challenge(self, address.secret)
        answer_challenge(self, address.secret)

    def send(self, message: Any) -> None:
        self.send_bytes(pickle.dumps(message))  # multiprocessing's own pickler is slow to set up

    def send_file(self, file: int) -> None:
        socket.send_fds(self._socket, [b"f"], [file])

    def recv_file(self) -> int:
        """No other message may be on its way, or reading ahead would drop the file."""
        data, files, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not data:
            raise ConnectionResetError("the other end is closed")
        if not files:
            raise OSError(errno.EMFILE, "a writer cannot open its queue: too many open files")
        return files[0]

    def _recv(self, size: int) -> Any:
        """Reads ahead: after each system call, a thread waits up to 5 ms for a busy learner."""
        return super()._recv(size, self._read_ahead)  # type: ignore[misc]

    def _read_ahead(self, _: int, size: int) -> memoryview:
        if not self._ahead:
            flags = socket.MSG_WAITALL if size > _CHUNK else 0
            self._ahead = memoryview(self._socket.recv(max(size, _CHUNK), flags))
            if not self._ahead:
                raise ConnectionResetError("the other end is closed")
        taken, self._ahead = self._ahead[:size], self._ahead[size:]
        return taken

    @property
    def has_unread(self) -> bool:
        """Whether a further message came along with the last. Makes no system call."""
        return bool(self._ahead)

    def is_hung_up(self) -> bool:
        poll = select.poll()
        try:
            poll.register(self._socket, select.POLLHUP)
        except ValueError:  # closed at this end
            return True
        return bool(poll.poll(0))

    def interrupt(self) -> None:
        """Ends the connection, and the wait of any thread on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with no_fork:
            self._socket.close()
            super().close()
