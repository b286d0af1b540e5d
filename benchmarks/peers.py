"""The executor against six peers. Every sample comes from a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.contenders import BARE, OURS, PEERS, POOL, TLS, WORKERS
from benchmarks.harness import judge, show

ROUNDS = 3


def trial(name, suite):
    argv = [sys.executable, "-m", "benchmarks.trial", name, str(suite), str(time.time())]
    env = os.environ | {"PYTHONPATH": os.getcwd()}  # For peers whose workers start afresh.
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def medians(trials, rounds=ROUNDS):
    """For each figure, each trial's median. The trials take turns."""
    samples = [{label: trial(*spec) for label, spec in trials.items()} for _ in range(rounds)]
    figures = next(iter(samples[0].values()))
    return {
        figure: {label: statistics.median(s[label][figure] for s in samples) for label in trials}
        for figure in figures
    }


def scaled(row, factor):
    return {name: value * factor for name, value in row.items()}


def best_peer(row):
    return max(row[name] for name in PEERS)


def speed():
    rows = medians({name: (name, "speed") for name in OURS | PEERS})

    show("No-op functions, one submit each", "tasks/s", row := rows["noop"])
    judge("bare / fastest peer", row[BARE] / best_peer(row), at_least=4)
    judge("over TLS / fastest peer", row[TLS] / best_peer(row), at_least=3)

    show("1 ms tasks", "% efficiency", scaled(row := rows["millisecond"], 0.1 / WORKERS))
    judge("bare / fastest peer", row[BARE] / best_peer(row), at_least=1.05)

    show("One task at a time", "ms", scaled(row := rows["round trip"], 1000))
    judge(f"bare / {POOL}", row[BARE] / row[POOL], at_most=1.5)
    judge("over TLS / Ray", row[TLS] / row["Ray"], at_most=0.5)

    show("/bin/true", "commands/s", row := rows["commands"])
    judge("bare / fastest peer", row[BARE] / best_peer(row), at_least=1)

    show("A 100 MB array there and back", "s", row := rows["array"])
    judge("bare / Dask", row[BARE] / row["Dask"], at_most=1)

    show("Fresh process to first result", "s", row := rows["start"])
    judge("bare / Dask", row[BARE] / row["Dask"], at_most=0.7)


def scale():
    few, many, pool = "Pilotage, 100,000", "Pilotage, 1,000,000", f"{POOL}, 100,000"
    rows = medians({few: (BARE, 100_000), many: (BARE, 1_000_000), pool: (POOL, 100_000)})

    show("Queued tasks: time", "µs each", scaled(row := rows["seconds"], 1e6))
    judge("1,000,000 / 100,000", row[many] / row[few], at_most=1.5)
    show("Queued tasks: memory", "bytes each", row := rows["bytes"])
    judge(f"1,000,000 / {POOL}", row[many] / row[pool], at_most=1)

    row = scaled(medians({name: (name, "idle") for name in OURS}, rounds=1)["idle"], 100)
    show("An idle session, all its processes", "% of a core", row)
    judge("the larger", max(row.values()), at_most=5)


def main():
    speed()
    scale()


if __name__ == "__main__":
    main()
