"""The caller's end of the process that ``cores.c`` describes."""

import os
import socket
import struct
import subprocess
import weakref
from pathlib import Path

from pilotage.accel.host.heap import Block, Heap
from pilotage.accel.source import ENTRY

_FIND, _MAP, _UNMAP = range(3)
_REQUEST = struct.Struct("=3Q")
_ADDRESS = struct.Struct("=Q")
_ANSWER_SECONDS = 120


class CoreProcess:
    """Its methods raise ``OSError`` if it refuses, or has died."""

    def __init__(self, program: Path, cores: int, board: int, heap: Heap) -> None:
        self._heap = heap
        self._mapped: dict[int, tuple[int, int]] = {}
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(_ANSWER_SECONDS)
        with theirs:
            fds = theirs.fileno(), board, heap.fd
            self._child = subprocess.Popen(
                ["pilotage-cores", *map(str, (os.getpid(), cores, *fds))],
                executable=program,
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,  # Ctrl-C is for the caller to act on.
            )
        self.exit_code = self._child.poll
        self.kill = weakref.finalize(self, _kill, self._child, self._control, os.getpid())
        self._answer()

    def find(self, library: str, handler: str) -> int:
        """Load a library, if this is its first use, and return a handler's address."""
        text = os.fsencode(f"{library}\0{ENTRY}{handler}\0")
        self._control.send(_REQUEST.pack(_FIND, 0, 0) + text)
        return self._answer()

    def address_of(self, block: Block) -> int:
        if block.offset not in self._mapped:
            while self._heap.freed:
                if stale := self._mapped.pop(self._heap.freed.popleft(), None):
                    self._control.send(_REQUEST.pack(_UNMAP, *stale))
            self._control.send(_REQUEST.pack(_MAP, block.offset, block.span))
            self._mapped[block.offset] = self._answer(), block.span
        return self._mapped[block.offset][0]

    def _answer(self) -> int:
        try:
            answer = self._control.recv(2048)
        except BaseException:  # The answer would be taken for that of the next request.
            self.kill()
            raise
        if not answer:
            raise ConnectionError("the device's process has ended")
        address: int = _ADDRESS.unpack_from(answer)[0]
        if not address:
            raise OSError(answer[_ADDRESS.size :].decode(errors="replace"))
        return address


def _kill(child: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        child.kill()
        child.wait()
    else:
        child.returncode = 0  # In a fork of the caller, there is no child to wait for.
    control.close()
