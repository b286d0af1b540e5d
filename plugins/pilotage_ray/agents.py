"""A session's agents, each an actor, and the thread in which it does whatever may block."""

import asyncio
import concurrent.futures
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pilotage.engine import RAY_IS_MISSING, Accept
from pilotage.errors import ConfigError, SubmitError
from pilotage_ray.link import ActorLink, Store, describe_failure, while_ray_lasts

if TYPE_CHECKING:
    from pilotage_ray.cluster import Cluster

T = TypeVar("T")
_SET_BY_IMPORT = "RAY_CLIENT_MODE"


class Agents:
    def __init__(self, accept: Accept) -> None:
        self._accept = accept
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "pilotage-ray")
        self._cluster: Cluster | None = None
        self._store = Store(lambda value: self.in_thread(self.cluster.put, value))

    @property
    def cluster(self) -> "Cluster":
        assert self._cluster is not None
        return self._cluster

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def connect(self, host: str | None) -> "Cluster":
        """The first call that succeeds decides which Ray it is. See ``Cluster.acquire``."""
        await self.in_thread(self._connect, host)
        if loss := self.cluster.loss():
            raise SubmitError(f"Ray can take no more pilots: {loss}")
        return self.cluster

    async def serve(
        self, actor: Any, start: Awaitable[None], at_end: Callable[[str | None], Awaitable[None]]
    ) -> None:
        """An agent's whole life. ``at_end`` hears of its end, and any failure, before the fleet."""
        try:
            await while_ray_lasts(self.cluster, start)
        except Exception as error:
            await at_end(describe_failure(error))
            return
        link = ActorLink(self.cluster, actor, self._store)
        peer, failure = self._accept(link), None
        try:
            failure = await link.serve(peer)
            await at_end(failure)
        finally:
            peer.link_ended(failure or "the link was closed")

    async def close(self) -> None:
        self._store.clear()
        await self.in_thread(self._release)
        self._thread.shutdown()

    def _connect(self, host: str | None) -> None:
        inherited = _SET_BY_IMPORT in os.environ
        try:
            from pilotage_ray.cluster import Cluster
        except ImportError as error:
            raise ConfigError(f"{RAY_IS_MISSING} ({error})") from error
        if not inherited:
            os.environ.pop(_SET_BY_IMPORT, None)
        self._cluster = self._cluster or Cluster.acquire(host)

    def _release(self) -> None:
        if self._cluster:
            self._cluster.release()
