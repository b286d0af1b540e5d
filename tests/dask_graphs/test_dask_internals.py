"""What ``pilotage_dask.internals`` and the worker take from Dask beyond its documented interface.

A failure here names what has changed upstream.
"""

import inspect
import pkgutil

import pytest
from dask.task_spec import Task, TaskRef

from pilotage_dask.internals import unfuse

PARAMETERS = {
    "dask._task_spec:_execute_subgraph": "inner_dsk outkey inkeys dependencies",
    "dask._task_spec:Task.__init__": "_data_producer",
    "dask.local:batch_execute_tasks": "it",
    "dask.local:execute_task": "key task_info dumps loads get_id pack_exception",
    "distributed:Client._close": "self",
    "distributed:Scheduler.gather_on_worker": "worker_address who_has",
    "distributed:Scheduler.handle_worker_status_change": "status worker stimulus_id",
    "distributed:Scheduler.remove_worker": "address stimulus_id expected",
    "distributed:Scheduler._transition_no_worker_erred": "cause exception traceback exception_text",
    "distributed:Scheduler._transition_queued_erred": "cause exception traceback traceback_text",
    "distributed:Worker.close": "executor_wait",
    "distributed:Worker.execute": "key stimulus_id",
    "distributed:Worker.handle_stimulus": "stims",
}
#: Behaviour that has no name of its own, by the words that show it.
SOURCES = {
    "distributed:Client.__init__": "Client._instances.add",
    "distributed:Client.close": "self._loop_runner.stop()",
    "distributed:Scheduler.remove_worker": "ts.suspicious += 1",
    "distributed:Scheduler.start_unsafe": "handshake_overrides",
    "distributed:Worker._send_worker_status_change": '"worker-status-change"',
    "distributed:Worker.execute": '"ThreadPoolExecutor" in',
    "distributed.worker_state_machine:WorkerState._ensure_computing": "< self.nthreads",
    "distributed.core:Server.__init__": "_ongoing_background_tasks",
    "distributed.threadpoolexecutor:rejoin": ".submit(",
    "distributed.threadpoolexecutor:secede": "thread_state.proceed = False",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    wanted = PARAMETERS[name].split()
    assert [
        p for p in inspect.signature(pkgutil.resolve_name(name)).parameters if p in wanted
    ] == wanted


@pytest.mark.parametrize("name", SOURCES)
def test_behaviour(name):
    assert SOURCES[name] in inspect.getsource(pkgutil.resolve_name(name))


def test_a_tasks_fields():
    fields = "func args kwargs key _dependencies _data_producer _token _repr _is_coro"
    assert set(Task.get_all_slots()) == set(fields.split())


def test_the_layout_of_a_fused_task():
    first, second = Task("a", abs, TaskRef("input")), Task("b", str, TaskRef("a"))
    graph, output, inputs = unfuse(Task.fuse(first, second))
    assert (graph, output) == ({"a": first, "b": second}, "b")
    assert inputs["input"]({"input": 5}) == 5
