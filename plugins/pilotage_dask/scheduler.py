"""The Dask scheduler that a session starts for ``dask_client()``."""

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING

from distributed import Client, Scheduler

from pilotage.driver.observer import Observer
from pilotage.driver.surroundings import own_import_path
from pilotage.messages import Extend
from pilotage.scheduling.pilots import Node
from pilotage_dask.addresses import LOOPBACK
from pilotage_dask.keys import security_from, write_key

if TYPE_CHECKING:
    from pilotage.session import Session

_WORKERS = "pilotage_dask.workers:Workers"


class OwnScheduler(Observer):
    """Runs on the session's loop, and has every agent, present or future, start workers for it."""

    def __init__(self, session: "Session", key: str) -> None:
        self._coordinator = session._coordinator
        self._key = key
        self._clients: list[Client] = []
        session._thread.run(self._start())

    def client(self) -> Client:
        client = Client(self._scheduler.address, security=security_from(self._key))
        self._clients.append(client)
        return client

    def node_joined(self, node: Node) -> None:
        order = {"address": self._scheduler.address, "key": self._key, "path": own_import_path()}
        self._coordinator.links[node].send(Extend(_WORKERS, order))

    async def closing(self) -> None:
        for client in self._clients:
            with contextlib.suppress(RuntimeError):  # No new threads while Python exits.
                await asyncio.to_thread(client.close)
        await self._scheduler.close()

    async def _start(self) -> None:
        logging.getLogger("distributed").setLevel(logging.WARNING)
        self._scheduler = await Scheduler(
            host=LOOPBACK,
            port=0,
            protocol="tls",
            security=security_from(self._key),
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
        )
        self._coordinator.observers.append(self)
        for node in self._coordinator.links:
            self.node_joined(node)


def dask_client(session: "Session") -> Client:
    """A client of the session's one scheduler, which is started on first use."""
    for observer in session._coordinator.observers:
        if isinstance(observer, OwnScheduler):
            return observer.client()
    key = session._directory.path / "dask-key.pem"
    write_key(key)
    return OwnScheduler(session, str(key)).client()
