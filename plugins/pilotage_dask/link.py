"""A link between the driver and an agent, over one of Dask's comms."""

import asyncio
import contextlib
from typing import Any

from distributed.comm import Comm, CommClosedError
from distributed.protocol import to_serialize

from pilotage.engine import Peer
from pilotage.serialization.buffers import from_frames, to_frames

_CLOSE_SECONDS = 5


class CommLink:
    """Each write carries all the messages that have gathered since the last one."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._unsent: list[Any] = []
        self._closing = False
        self._wake = asyncio.Event()
        self._writer = asyncio.create_task(self._write())

    def send(self, message: Any) -> None:
        if not self._closing:
            self._unsent.append(message)
            self._wake.set()

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    async def serve(self, peer: Peer) -> None:
        """Deliver messages until the link ends."""
        reason = "the link was closed"
        try:
            while True:
                for message in from_frames(list(await self._comm.read())):
                    peer.receive(message)
        except CommClosedError as error:
            reason = f"the link was lost ({error})"
        finally:
            self._closing = True
            self._writer.cancel()
            self._comm.abort()
            peer.link_ended(reason)

    async def _write(self) -> None:
        try:
            with contextlib.suppress(CommClosedError, TimeoutError):
                while self._unsent or not self._closing:
                    await self._wake.wait()
                    self._wake.clear()
                    if self._unsent:
                        await self._comm.write(self._take_frames())
                await asyncio.wait_for(self._comm.close(), _CLOSE_SECONDS)
        finally:
            self._comm.abort()

    def _take_frames(self) -> list[Any]:
        messages, self._unsent = self._unsent, []
        data, *large = to_frames(messages)
        return [data, *map(to_serialize, large)]
