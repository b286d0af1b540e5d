"""The cost of a Dask task: 10,000 tiny ones, on ``PilotCluster`` and on ``LocalCluster``."""

import functools
import uuid

from benchmarks.dask_graphs import compare


def tiny_tasks(count, client):
    name = f"tiny-{uuid.uuid4().hex}"
    graph = {(name, i): (abs, -1) for i in range(count)}
    assert sum(client.get(graph, list(graph))) == count


def main():
    workloads = {"10,000 tiny tasks": functools.partial(tiny_tasks, 10_000)}
    compare(workloads, [functools.partial(tiny_tasks, 100)], rounds=1)


if __name__ == "__main__":
    main()
