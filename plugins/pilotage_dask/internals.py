"""Every use of a name that Dask keeps private. A test names what has changed upstream."""

import asyncio
import contextlib
import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

from dask._task_spec import (
    Alias,
    DataNode,
    GraphNode,
    NestedContainer,
    Task,
    TaskRef,
    _execute_subgraph,
)
from dask.typing import Key
from distributed import Client, Scheduler, Worker, secede
from distributed.comm import Comm
from distributed.scheduler import TaskState
from distributed.shuffle._core import P2PBarrierTask
from distributed.threadpoolexecutor import ThreadPoolExecutor
from distributed.threadpoolexecutor import thread_state as _pool_thread
from distributed.worker_state_machine import UnpauseEvent

__all__ = ["DataNode", "GraphNode", "NestedContainer", "Task"]


def with_parts(task: Task, func: Callable[..., Any], args: Any, kwargs: Any) -> Task:
    """A copy of a task, of any subclass, that makes another call on the same dependencies."""
    twin = copy.copy(task)
    twin.func, twin.args, twin.kwargs = func, args, kwargs
    twin._token = twin._repr = twin._is_coro = None
    return twin


def unfuse(node: GraphNode) -> tuple[dict[Key, GraphNode], Key, dict[Key, Any]] | None:
    """A fused task's inner graph, its output, and the argument that feeds each of its inputs."""
    if not isinstance(node, Task) or node.func is not _execute_subgraph:
        return None
    graph, output, inputs, *arguments = node.args
    feeds = (Alias(each) if isinstance(each, TaskRef) else each for each in arguments)
    return graph, output, dict(zip(inputs, feeds, strict=False))


def replace_recipe(scheduler: Scheduler, ts: TaskState, load: Callable[[], Any], why: str) -> None:
    """If a finished task is ever needed again, let it call ``load``, and depend on nothing."""
    ts.run_spec = Task(ts.key, load, _data_producer=True)
    ts.priority = ts.priority or (0, 0, 0)  # Scattered data has none.
    ts.resource_restrictions = ts.worker_restrictions = ts.host_restrictions = None
    dependencies = list(ts.dependencies)
    ts.dependencies.clear()
    for dependency in dependencies:
        dependency.dependents.discard(ts)
    orphans = (each for each in dependencies if not each.dependents and not each.who_wants)
    scheduler.transitions({each.key: "forgotten" for each in orphans}, why)


def feeds_a_shuffle(ts: TaskState) -> bool:
    """Whether its result only stands for work that a restarted shuffle must do again."""
    return any(isinstance(each.run_spec, P2PBarrierTask) for each in (ts, *ts.dependents))


def fail(scheduler: Scheduler, key: Key, details: dict[str, Any], why: str) -> None:
    """Fail a task that is in ``no-worker`` or ``queued``, and all that depend on it."""
    scheduler.transitions(scheduler.transition(key, "erred", why, cause=key, **details), why)


def leave_thread_pool() -> None:
    """Let the worker run another task beside this thread's, unless it already does."""
    if getattr(_pool_thread, "proceed", False):
        secede()


class RejoinAwareThreadPoolExecutor(ThreadPoolExecutor):
    """Dask takes an executor for a process pool unless its name has "ThreadPoolExecutor" in it."""

    def __init__(self, threads: int, on_rejoin: Callable[[], None]) -> None:
        super().__init__(threads, thread_name_prefix="Dask-Default-Threads")  # type: ignore[no-untyped-call]
        self._on_rejoin = on_rejoin

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if not getattr(_pool_thread, "proceed", True):  # Only ``rejoin`` submits from there.
            self._on_rejoin()
        return super().submit(fn, *args, **kwargs)  # type: ignore[no-untyped-call]


def claim_status(worker: Worker, status: str, why: str) -> None:
    """Have the scheduler treat a worker as if it had this status. It goes on moving data."""
    worker.batched_send({"op": "worker-status-change", "status": status, "stimulus_id": why})


def offer_all_ready_tasks(worker: Worker) -> None:
    """Have ``execute`` called for every ready task from now on, however busy the threads are."""
    worker.state.nthreads = sys.maxsize
    worker.handle_stimulus(UnpauseEvent(stimulus_id="pilotage"))


def live_clients() -> Iterable[Client]:
    return list(Client._instances)


async def close_client(client: Client) -> Callable[[], None]:
    """Close a client that shares this loop. Call the result elsewhere, to let the loop go."""
    loop: Any = client.loop
    if loop.asyncio_loop is not asyncio.get_running_loop():
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            loop.add_callback(client._close)
        return lambda: None
    await client._close()
    return client._loop_runner.stop


async def listen(scheduler: Scheduler, address: str) -> str:
    """Open one more listener, like those that the scheduler started with."""
    await scheduler.listen(
        address,
        allow_offload=False,
        handshake_overrides={"pickle-protocol": 4, "compression": None},
        **scheduler.security.get_listen_args("scheduler"),
    )
    opened: str = scheduler.listeners[-1].contact_address
    return opened


def tell_workers_first(scheduler: Scheduler, message: dict[str, Any]) -> None:
    """Send a message in a batch of its own: a worker unpickles a whole batch before it acts."""

    async def write(comm: Comm) -> None:
        with contextlib.suppress(OSError):
            await comm.write([message])

    for stream in scheduler.stream_comms.values():
        if stream.comm is None:
            stream.send(message)
        else:
            scheduler._ongoing_background_tasks.call_soon(write, stream.comm)
