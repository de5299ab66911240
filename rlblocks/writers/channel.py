"""Messages over a Unix socket. Its closing is how each side learns of the other's death."""

import contextlib
import os
import pickle
import secrets
import select
import socket
import struct
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import answer_challenge, deliver_challenge
from multiprocessing.util import get_temp_dir
from typing import Any, NamedTuple

_SIZES = struct.Struct("<IQ")  # of a message, and of its payload
_CHUNK = 2**16


class Address(NamedTuple):
    """Where an owner listens, and the secret that both sides prove before they unpickle."""

    name: str
    secret: bytes


# A forked process must not keep these open, or it would hide its parent's death from the peer.
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
no_fork = threading.RLock()


def _close_inherited() -> None:
    no_fork.release()
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_close_inherited
    )


def _new_socket(listener: socket.socket | None = None) -> socket.socket:
    with no_fork:
        new = socket.socket(socket.AF_UNIX) if listener is None else listener.accept()[0]
        _sockets.add(new)
    new.setblocking(True)  # whatever the default timeout is
    new.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
    return new


def _is_ready(connection: socket.socket, events: int, milliseconds: int | None) -> bool:
    """Whether one of the events or a hang-up has happened."""
    poll = select.poll()
    poll.register(connection, events)
    return bool(poll.poll(milliseconds))


class Listener:
    """The socket at which an owner waits for writers."""

    def __init__(self) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise NotImplementedError("writers need Unix sockets; here, use rlblocks.distributed")
        name = f"rlblocks-{secrets.token_hex(8)}"
        # Linux has names that are no files, so that even a killed owner leaves nothing.
        name = f"\0{name}" if sys.platform == "linux" else os.path.join(get_temp_dir(), name)
        self.address = Address(name, secrets.token_bytes(32))
        self._socket, self._stopped = _new_socket(), False
        self._socket.bind(name)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)

    def __iter__(self) -> Iterator["Channel"]:
        """Yields a channel for each process that connects, until `stop`."""
        with self._socket:
            while not self._stopped:
                # With a time limit, as only Linux ends the wait at a shutdown.
                if _is_ready(self._socket, select.POLLIN, 1000) and not self._stopped:
                    try:
                        yield Channel(_new_socket(self._socket))
                    except (BlockingIOError, ConnectionError):  # it has gone again
                        pass
                    except OSError as error:  # such as too many open files
                        warnings.warn(f"a writer has to wait: {error}", RuntimeWarning, 1)
                        time.sleep(1)

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Channel:
    """One end of a connection. Raises `ConnectionError` once the other end is closed."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = bytearray()
        self.files: deque[int] = deque()  # descriptors that came with messages, in their order

    @classmethod
    def connect(cls, address: Address) -> "Channel":
        channel: Any = cls(_new_socket())
        try:
            channel._socket.connect(address.name)
            answer_challenge(channel, address.secret)
            deliver_challenge(channel, address.secret)
        except BaseException:
            channel.close()
            raise
        return channel

    def authenticate(self: Any, address: Address) -> None:
        """The owner's half of `connect`."""
        deliver_challenge(self, address.secret)
        answer_challenge(self, address.secret)

    # The two calls that multiprocessing's challenges make. Theirs are short.

    def send_bytes(self, data: bytes) -> None:
        self._socket.sendall(bytes([len(data)]) + data)

    def recv_bytes(self, limit: int) -> bytes:
        return bytes(self._take(self._take(1)[0]))

    def send(self, message: Any, payload: bytes | memoryview = b"", file: int = -1) -> None:
        """Sends a short message, with any amount of bytes or with a file descriptor."""
        pickled = pickle.dumps(message)
        data = _SIZES.pack(len(pickled), len(payload)) + pickled
        if file >= 0:
            data = data[socket.send_fds(self._socket, [data], [file]) :]
        if len(payload) < _CHUNK:
            data, payload = data + payload, b""
        if data:
            self._socket.sendall(data)
        if payload:
            self._socket.sendall(payload)

    def receive(self) -> tuple[Any, bytearray]:
        """The next message and its payload, whole: one that its sender did not finish is lost."""
        size, payload_size = _SIZES.unpack(self._take(_SIZES.size))
        return pickle.loads(self._take(size)), self._take(payload_size)

    def _take(self, count: int) -> bytearray:
        unread = self._unread
        if count - len(unread) > _CHUNK:
            return self._take_long(count)
        while len(unread) < count:
            data, files, _, _ = socket.recv_fds(self._socket, _CHUNK, 1)
            self.files.extend(files)
            if not data:
                raise ConnectionResetError("the other end is closed")
            unread += data
        taken = unread[:count]
        del unread[:count]
        return taken

    def _take_long(self, count: int) -> bytearray:
        taken, filled = bytearray(count), len(self._unread)
        taken[:filled] = self._unread
        self._unread.clear()
        while filled < count:
            received = self._socket.recv_into(memoryview(taken)[filled:], 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionResetError("the other end is closed")
            filled += received
        return taken

    @property
    def has_unread(self) -> bool:
        """Whether a further message came along with the last. Makes no system call."""
        return bool(self._unread)

    def can_receive(self) -> bool:
        return self.has_unread or _is_ready(self._socket, select.POLLIN, 0)

    def is_hung_up(self) -> bool:
        try:
            return _is_ready(self._socket, select.POLLHUP, 0)
        except ValueError:  # closed at this end
            return True

    def interrupt(self) -> None:
        """Ends the connection, and the wait of any thread on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        while self.files:
            os.close(self.files.pop())
