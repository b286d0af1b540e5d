"""One contender in one fresh process: ``python -m benchmarks.trial NAME SUITE LAUNCHED_AT``."""

import importlib
import json
import sys
import time

from benchmarks.contenders import OURS, PEERS, WORKERS

#: About how long each measurement lasts, so that slow and fast contenders are timed equally well.
SECONDS = 1.0


def noop():
    pass


def echo(value):
    return value


def burn_a_millisecond():
    import time

    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass


def wait_for_lock(path):
    import fcntl

    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def rate(contender, submit, most):
    def seconds_for(count):
        return timed(lambda: contender.gather([submit() for _ in range(count)]))

    seconds_for(20)
    count = min(most, max(200, int(200 * SECONDS / seconds_for(200))))
    return count / seconds_for(count)


def round_trip(contender, work):
    times = []
    while sum(times) < SECONDS:
        times.append(timed(lambda: contender.gather([contender.submit(work.noop)])))
    return sorted(times)[len(times) // 2]


def array_echo(contender, work):
    import numpy as np

    array, times = np.random.default_rng(0).random(100_000_000 // 8), []
    while len(times) < 5 and sum(times) < 5 * SECONDS:
        start = time.perf_counter()
        [back] = contender.gather([contender.submit(work.echo, array)])
        times.append(time.perf_counter() - start)
        assert np.array_equal(array, back)
        del back
    return sorted(times)[len(times) // 2]


def family():
    import psutil

    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def idle_share():
    processes = family()
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(5)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 5


def speed(contender, work):
    return {
        "noop": rate(contender, lambda: contender.submit(work.noop), 20_000),
        "millisecond": rate(contender, lambda: contender.submit(work.burn_a_millisecond), 2000),
        "round trip": round_trip(contender, work),
        "commands": rate(contender, lambda: contender.command(["/bin/true"]), 2000),
        "array": array_echo(contender, work),
    }


def queued(contender, work, count):
    """Every task is queued, behind workers that wait for a lock, before any runs."""
    import fcntl
    import tempfile

    with tempfile.NamedTemporaryFile() as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        for _ in range(WORKERS):
            contender.submit(work.wait_for_lock, gate.name)
        before, start = family()[0].memory_info().rss, time.perf_counter()
        futures = [contender.submit(work.noop) for _ in range(count)]
        grown = family()[0].memory_info().rss - before
        fcntl.flock(gate, fcntl.LOCK_UN)
        contender.gather(futures)
    return {"seconds": (time.perf_counter() - start) / count, "bytes": grown / count}


def main():
    name, suite, launched_at = sys.argv[1:]
    # Ours get the hard case, functions in __main__. The peers get their fast one, importable ones.
    work = sys.modules[__name__] if name in OURS else importlib.import_module("benchmarks.trial")
    with (OURS | PEERS)[name]() as contender:
        contender.gather([contender.submit(work.noop)])
        figures = {"start": time.time() - float(launched_at)}
        if suite == "speed":
            figures |= speed(contender, work)
        elif suite == "idle":
            figures["idle"] = idle_share()
        else:
            figures |= queued(contender, work, int(suite))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
