"""Two-rank functions against executorlib, and the memory of a long dispatch."""

import resource
import subprocess
import sys
import time

import pilotage
from benchmarks.harness import interleave, judge, show

TASKS = 2000


def allreduce(x):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(x)


def rate(executor, expected):
    start = time.perf_counter()
    results = [future.result() for future in [executor.submit(allreduce, 1) for _ in range(TASKS)]]
    seconds = time.perf_counter() - start
    assert results == [expected] * TASKS
    return TASKS / seconds


def functions():
    import executorlib  # Not above, where it would swell the memory that is measured.

    def peer():
        # Its idle ranks spin, so they must not be there while the other is measured.
        with executorlib.SingleNodeExecutor(
            max_workers=1,
            block_allocation=True,
            resource_dict={"cores": 2},
            hostname_localhost=True,
        ) as executor:
            executor.submit(allreduce, 1).result()
            return rate(executor, [2, 2])

    def ours():
        with pilotage.Executor(2) as executor:
            pair = executor.options(mpi_ranks=2)
            pair.submit(allreduce, 1).result()
            return rate(pair, 2)

    rates = interleave({"executorlib, block allocation": peer, "Pilotage": ours}, rounds=3)
    show("Two-rank allreduce functions", "tasks/s", rates)
    judge(
        "against executorlib",
        rates["Pilotage"] / rates["executorlib, block allocation"],
        at_least=2,
    )


def dispatch_and_print_peak(count):
    total = 0

    def collector():
        nonlocal total
        while True:
            total += (yield)[2]

    with pilotage.Executor(2) as executor:
        jobs = ((abs, [-1]) for _ in range(count))
        pilotage.dispatch(jobs, collector(), executor=executor, window=2048)
    assert total == count
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def memory():
    peaks = {}
    for count in 100_000, 1_000_000:
        code = f"from benchmarks import mpi; mpi.dispatch_and_print_peak({count})"
        peaks[f"{count:,} jobs"] = float(subprocess.check_output([sys.executable, "-c", code]))
    show("Peak memory of a dispatch to a collector", "MiB", peaks)
    judge("growth", peaks["1,000,000 jobs"] / peaks["100,000 jobs"], at_most=1.2)


def main():
    memory()  # First, since a child's peak starts at its parent's.
    functions()


if __name__ == "__main__":
    main()
