"""Commands to a group of four host cores, against a thread pool with one task for each member."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import interleave, judge, show
from pilotage import accel

GROUP = 4
SOURCE = """
#include <pilotage/core.h>
PT_HANDLER(nothing) { pt_result(core, core->me); }
PT_HANDLER(compute) {
    uint32_t state = 1;
    PT_FOR(i, core, core->args[0]) state = (state ^ state >> 15) * 2654435761u + 1;
    pt_result(core, state);
}
"""


def member(rank):
    return rank


def per_second(submit, wait, count):
    start = time.perf_counter()
    assert len(wait([submit() for _ in range(count)])) == count
    return count / (time.perf_counter() - start)


def microseconds(call, count=1500):
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def compare_commands(run, pool):
    def to_group():
        return run.submit("nothing", group=(0, GROUP), result=True)

    def by_size():
        return run.submit("nothing", group=GROUP, result=True)

    def to_pool():
        return [pool.submit(member, rank) for rank in range(GROUP)]

    def from_pool(futures):
        return [future.result() for future in futures]

    rates = interleave(
        {
            "pilotage": lambda: per_second(to_group, run.wait, 50_000),
            "pilotage, placed by size": lambda: per_second(by_size, run.wait, 50_000),
            "ThreadPoolExecutor": lambda: per_second(
                to_pool, lambda groups: list(map(from_pool, groups)), 3_000
            ),
        }
    )
    show("Pipelined commands to a group of 4", "per second", rates)
    judge("against the pool", rates["pilotage"] / rates["ThreadPoolExecutor"], at_least=8)

    trips = interleave(
        {
            "pilotage": lambda: microseconds(lambda: run.wait(to_group())),
            "pilotage, placed by size": lambda: microseconds(lambda: run.wait(by_size())),
            "ThreadPoolExecutor": lambda: microseconds(lambda: from_pool(to_pool())),
        }
    )
    show("Round trip", "µs", trips)
    judge("against the pool", trips["pilotage"] / trips["ThreadPoolExecutor"], at_most=1)


def compare_cores(run):
    def seconds(cores):
        start = time.perf_counter()
        run.wait(run.submit("compute", group=(0, cores), args=[200_000_000]))
        return time.perf_counter() - start

    times = interleave({"1 core": lambda: seconds(1), "2 cores": lambda: seconds(2)})
    show("A compute-bound kernel", "s", times)
    judge("speed-up", times["1 core"] / times["2 cores"], at_least=1.8)


def main():
    with accel.open("host", cores=16) as device, ThreadPoolExecutor(GROUP) as pool:
        run = device.load(accel.Program("benchmark", source=SOURCE))
        compare_commands(run, pool)
        compare_cores(run)


if __name__ == "__main__":
    main()
