"""A link between the driver and an agent, over one of Dask's comms."""

import asyncio
import contextlib

from distributed.comm import Comm, CommClosedError
from distributed.protocol import to_serialize

from pilotage.engine import Outbox, Peer
from pilotage.serialization.buffers import from_frames, to_frames

_CLOSE_SECONDS = 5


class CommLink(Outbox):
    """Each write carries all the messages that have gathered since the last one."""

    def __init__(self, comm: Comm) -> None:
        super().__init__()
        self._comm = comm
        self._writer = asyncio.create_task(self._write())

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
            self.close()
            self._writer.cancel()
            self._comm.abort()
            peer.link_ended(reason)

    async def _write(self) -> None:
        try:
            with contextlib.suppress(CommClosedError, TimeoutError):
                last = False
                while not last:
                    last = await self._write_gathered()
                await asyncio.wait_for(self._comm.close(), _CLOSE_SECONDS)
        finally:
            self._comm.abort()

    async def _write_gathered(self) -> bool:
        messages, last = await self.take()
        if messages:
            data, *large = to_frames(messages)
            await self._comm.write([data, *map(to_serialize, large)])
        return last
