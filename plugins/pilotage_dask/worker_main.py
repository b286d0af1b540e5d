"""A Dask worker process, in which every task holds a lease from the agent."""

import asyncio
import logging
import queue
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from distributed import Worker, get_worker
from distributed.threadpoolexecutor import ThreadPoolExecutor

from pilotage import task_context
from pilotage.processes.framing import BlockingChannel
from pilotage_dask.addresses import LOOPBACK
from pilotage_dask.keys import security_from


class _LeasedThreadPoolExecutor(ThreadPoolExecutor):
    """Dask takes an executor for a process pool unless its name has "ThreadPoolExecutor" in it."""

    def __init__(self, channel: BlockingChannel) -> None:
        super().__init__(1, thread_name_prefix="Dask-Default-Threads")  # type: ignore[no-untyped-call]
        self._channel = channel
        self._sending = threading.Lock()
        self._grants: dict[int, queue.SimpleQueue[dict[str, Any]]] = {}
        self._local = threading.local()
        task_context.current = self._context
        threading.Thread(target=self._listen, daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":  # type: ignore[override]
        future: Future[Any] = super().submit(self._run, fn, args, kwargs)  # type: ignore[no-untyped-call]
        return future

    def _run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = threading.get_ident()
        grants = self._grants.setdefault(thread, queue.SimpleQueue())
        self._send("claim", thread)
        self._local.slot = grants.get()
        try:
            return fn(*args, **kwargs)
        finally:
            self._local.slot = None
            self._send("release", thread)

    def _send(self, verb: str, thread: int) -> None:
        with self._sending:
            self._channel.send((verb, thread))

    def _listen(self) -> None:
        while True:
            thread, slot = self._channel.receive()
            self._grants[thread].put(slot)

    def _context(self) -> task_context.Context | None:
        slot = getattr(self._local, "slot", None)
        if slot is None:
            return None
        return task_context.Context(task_id=str(get_worker().get_current_task()), **slot)


def main(connection: int) -> None:
    channel = BlockingChannel(socket.socket(fileno=connection))
    order = channel.receive()
    sys.path[:0] = order["path"]
    asyncio.run(_serve(channel, order))


async def _serve(channel: BlockingChannel, order: dict[str, Any]) -> None:
    logging.getLogger("distributed").setLevel(logging.WARNING)
    async with Worker(
        order["address"],
        host=LOOPBACK,
        nthreads=1,
        executor=_LeasedThreadPoolExecutor(channel),
        security=security_from(order["key"]),
        dashboard_address=f"{LOOPBACK}:0",
    ) as worker:
        await worker.finished()
