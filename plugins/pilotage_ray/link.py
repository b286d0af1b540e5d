"""The driver's end of the link to an agent's actor."""

import asyncio
import contextlib
import functools
import pickle
import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from pilotage.engine import Outbox, Peer
from pilotage.serialization.buffers import LARGE, from_frames, to_frames

if TYPE_CHECKING:
    from pilotage_ray.cluster import Cluster

_CLOSE_SECONDS = 2
_CHECK_SECONDS = 1


class Store:
    """Puts large buffers in Ray's object store. An array given to many tasks goes there once."""

    def __init__(self, put: Callable[[object], Awaitable[Any]]) -> None:
        self._put = put
        self._references: dict[int, Any] = {}

    async def reference(self, buffer: memoryview) -> Any:
        # Such tasks share one snapshot of the array, which never changes.
        key = id(buffer.obj)
        if key in self._references:
            return self._references[key]
        reference = await self._put(pickle.PickleBuffer(buffer))
        with contextlib.suppress(TypeError):  # Plain bytes, which are not shared.
            weakref.finalize(buffer.obj, self._references.pop, key, None)
            self._references[key] = reference
        return reference

    def clear(self) -> None:
        self._references.clear()


class ActorLink(Outbox):
    """One call is in flight each way, and carries all the messages that have gathered.

    That keeps them in order, and an actor takes as long over a large call as over a small one.
    """

    def __init__(self, cluster: "Cluster", actor: Any, store: Store) -> None:
        super().__init__()
        self._cluster = cluster
        self._actor = actor
        self._store = store

    async def serve(self, peer: Peer) -> str | None:
        """Deliver messages until the link ends. If it broke, say how. The caller tells ``peer``."""
        try:
            await while_ray_lasts(self._cluster, self._read(peer), self._write())
        except Exception as error:
            return describe_failure(error)
        finally:
            self.close()
        return None

    async def _read(self, peer: Peer) -> None:
        collect = functools.partial(self._cluster.call, self._actor.collect)
        answer = collect()
        while answer is not None:
            data, large, last = await answer
            answer = None if last else collect()
            for message in from_frames([data, *(memoryview(each) for each in large)]):
                peer.receive(message)
            del large  # Or the object store would hold a large result until the next message.

    async def _write(self) -> None:
        last = False
        while not last:
            last = await self._deliver()
        await self._cluster.call(self._actor.hang_up)
        await asyncio.sleep(_CLOSE_SECONDS)

    async def _deliver(self) -> bool:
        messages, last = await self.take()
        data, *large = to_frames(messages)
        parts = [
            bytes(each) if len(each) < LARGE else await self._store.reference(each)
            for each in large
        ]
        await self._cluster.call(self._actor.deliver, data, parts)
        return last


async def while_ray_lasts(cluster: "Cluster", *work: Awaitable[Any]) -> None:
    """Wait for the first of these. Raise if Ray goes, since calls in flight then never return."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        while not any(task.done() for task in tasks):
            cluster.check()
            await asyncio.wait(tasks, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        errors = [task.exception() for task in tasks if task.done()]
        if error := errors[0]:
            raise error
    finally:
        for task in tasks:
            task.cancel()


def describe_failure(error: Exception) -> str:
    # An error that the actor raised comes wrapped in Ray's own traceback.
    cause = getattr(error, "cause", None) or error
    return f"its Ray actor was lost: {' '.join(str(cause).split())}"
