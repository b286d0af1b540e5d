"""Messages on a Unix socket between a process and its own children."""

import os
import socket
import struct
from collections.abc import Generator
from typing import Any

from pilotage.serialization import buffers

# The size of the pickle, and the number of large buffers. Their sizes come before the pickle.
_HEADER = struct.Struct("=QI")
_MAX_FDS = 16


def encode(message: object) -> list[memoryview]:
    data, *large = buffers.to_frames(message)
    sizes = struct.pack(f"={len(large)}Q", *map(len, large)) if large else b""
    return [memoryview(_HEADER.pack(len(data), len(large)) + sizes + data), *large]


def decode() -> Generator[memoryview, None, Any]:
    """Yield buffers for the caller to fill from the socket, and return the message."""
    header = memoryview(bytearray(_HEADER.size))
    yield header
    size, count = _HEADER.unpack(header)
    body = memoryview(bytearray(8 * count + size))
    yield body
    large = [buffers.allocate(n) for n in struct.unpack_from(f"={count}Q", body)] if count else []
    for block in large:
        if len(block):
            yield memoryview(block)
    return buffers.from_frames([body[8 * count :], *large])


class BlockingChannel:
    """The child's end. It sleeps in the kernel between messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: object) -> None:
        for piece in encode(message):
            self.socket.sendall(piece)

    def receive(self, fds: list[int] | None = None) -> Any:
        """The next message, or ``EOFError``. Descriptors that came with it are added to ``fds``."""
        decoder = decode()
        try:
            while True:
                view = next(decoder)
                while view:
                    view = view[self._read_into(view, fds) :]
        except StopIteration as complete:
            return complete.value
        except ConnectionError as error:
            raise EOFError from error

    def _read_into(self, view: memoryview, fds: list[int] | None) -> int:
        if fds is None:
            count = self.socket.recv_into(view)
        else:
            data, received, _, _ = socket.recv_fds(self.socket, len(view), _MAX_FDS)
            for fd in received:
                os.set_inheritable(fd, False)
            fds += received
            count = len(data)
            view[:count] = data
        if not count:
            raise EOFError
        return count
