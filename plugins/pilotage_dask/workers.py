"""The agent's extension that starts Dask workers, and lends their tasks its cores."""

import socket
from typing import Any

from pilotage.agent.agent import Agent
from pilotage.agent.leases import Claim
from pilotage.config.requests import Request
from pilotage.matching.slots import Lease
from pilotage.processes.channel import Channel

_ONE_CORE = Request()


class Workers:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._workers: list[_Worker] = []

    def receive(self, body: Any) -> None:
        cores = self._agent.node.inventory.cores
        self._workers += (_Worker(self._agent, body) for _ in range(cores))

    async def drain(self) -> None:
        pass


class _Worker:
    def __init__(self, agent: Agent, order: dict[str, Any]) -> None:
        self._node = node = agent.node
        self._claims: dict[int, Claim] = {}
        self._leases: dict[int, Lease] = {}
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours, self._hear)
        with theirs:
            variables = dict(node.variables(_ONE_CORE, Lease(0, 1, 0)))
            node.family.start(
                "pilotage_dask.worker_main:main", self._exited, env=variables, fds=[theirs.fileno()]
            )
        self._channel.send(order)

    def _hear(self, message: tuple[str, int]) -> None:
        verb, thread = message
        if verb == "release":
            self._node.leases.release(self._leases.pop(thread))
            return

        def grant(lease: Lease) -> None:
            del self._claims[thread]
            self._leases[thread] = lease
            self._channel.send((thread, self._node.context(_ONE_CORE, lease)))

        self._claims[thread] = Claim(_ONE_CORE, grant)
        self._node.leases.claim(self._claims[thread])

    def _exited(self, code: int) -> None:
        self._channel.close()
        while self._claims:
            self._node.leases.withdraw(self._claims.popitem()[1])
        while self._leases:
            self._node.leases.release(self._leases.popitem()[1])
