"""Dispatch jobs until a result is large enough, with the ranks of an MPI job as the workers.

mpiexec -n 4 python examples/dynamic_dispatch.py
"""

import itertools
import threading

import pilotage

TARGET = 150


def double(value):
    context = pilotage.context()
    print(f"Processing {value} on {context.pilot_id} ({context.node}) as {context.task_id}")
    return 2 * value


def jobs(enough):
    for value in itertools.count():
        if enough.is_set():
            break
        yield double, [value]
    print("Generator finished")


def collector(results, enough):
    try:
        while True:
            index, (_, [value]), result = yield
            print(f"Result for {value} is {result}")
            results[index] = result
            if result >= TARGET:
                enough.set()
    except GeneratorExit:
        print("Collector finished")


results, enough = {}, threading.Event()
with pilotage.Session.from_mpi() as session:  # Only rank 0 goes on from here.
    pilotage.dispatch(jobs(enough), collector(results, enough), executor=session.executor())

assert results == {index: 2 * index for index in range(len(results))}
assert max(results.values()) >= TARGET
print(f"{len(results)} results, the last {results[len(results) - 1]}")
