"""``make soak``: mixed tasks on real processes, while runners and pilots are killed or frozen.

Fails if a result is lost or wrong, if anything hangs, if memory grows, or if a process, a
descriptor or a shared-memory segment is left. Then it fills a disk and cuts a link, in namespaces
of its own.
"""

import argparse
import collections
import concurrent.futures as cf
import contextlib
import gc
import logging
import os
import random
import signal
import statistics
import subprocess
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest

import pilotage
from helpers import is_gone, until
from pilotage import accel

WINDOW = 2000
#: Longer than it takes to notice a frozen process and replace its pilot.
HANG_SECONDS = 120
GROWTH_ALLOWED = 1.25

KERNEL = accel.Program(
    "soak",
    source="#include <pilotage/core.h>\nPT_HANDLER(next) { pt_result(core, core->args[0] + 1); }",
).kernel("next")


def slow_double(n):
    time.sleep(0.06)
    return 2 * n


def refuse(n):
    raise KeyError(n)


def across_ranks(n):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(n)


def on_a_gpu(n):
    return n, os.environ["CUDA_VISIBLE_DEVICES"] in ("0", "1")


def mixed_task(ex, n, roll):
    """A future, and what it must give."""
    if roll < 0.002:
        return ex.options(mpi_ranks=2).submit(across_ranks, n), 2 * n
    if roll < 0.004:
        return ex.options(core_group=2).submit(KERNEL, n), n + 1
    if roll < 0.008:
        return ex.submit(slow_double, n), 2 * n
    if roll < 0.012:
        return ex.submit(np.sum, np.full(50_000, n)), 50_000 * n
    if roll < 0.022:
        return ex.options(gpus=1).submit(on_a_gpu, n), (n, True)
    if roll < 0.032:
        return ex.submit(lambda: int(pilotage.run(["echo", str(n)]).stdout)), n
    if roll < 0.034:
        return ex.submit(refuse, n), KeyError
    return ex.submit(pow, n, 2), n * n


class Saboteur(threading.Thread):
    """Harms only this session's own pilots and their descendants."""

    def __init__(self, session, seed, pause):
        super().__init__(daemon=True)
        self.session, self.random, self.pause = session, random.Random(seed), pause
        self.done = threading.Event()
        self.deeds = collections.Counter()

    def run(self):
        while not self.done.wait(self.random.expovariate(1 / self.pause)):
            pilots = [pilot for pilot in self.session.pilots if pilot.state == "active"]
            with contextlib.suppress(psutil.Error, IndexError):
                victim, what = psutil.Process(int(self.random.choice(pilots).job_id)), "pilot"
                if self.random.random() < 0.75:
                    victim, what = self.random.choice(victim.children(recursive=True)), "child"
                harm = self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
                victim.send_signal(harm)
                self.deeds[f"{harm.name} to a {what}"] += 1


def work_through(session, count, seed):
    """Check every result, and return the driver's memory as it went."""
    ex = session.executor().options(retries=5, restarts=50)
    rolls, in_flight, memory = random.Random(seed), collections.deque(), []
    for n in range(count + WINDOW):
        if n < count:
            in_flight.append(mixed_task(ex, n, rolls.random()))
        if n >= WINDOW:
            future, expected = in_flight.popleft()
            assert cf.wait([future], HANG_SECONDS).done, f"{future} hangs: {future.explain()}"
            outcome = type(future.exception()) if expected is KeyError else future.result()
            assert outcome == expected, f"{future} gave {outcome!r}, not {expected!r}"
        if n % (count // 50) == 0:
            memory.append(psutil.Process().memory_info().rss)
    return memory


def soak(count, seed, pause):
    template = {"cores": 2, "resources": {"GPUs": ["CUDA0", "CUDA1"]}, "count": 2, "max_count": 2}
    me, segments = psutil.Process(), set(os.listdir("/dev/shm"))
    descriptors, elders = me.num_fds(), set(me.children(recursive=True))
    with tempfile.TemporaryDirectory() as folder:
        config = {"directory": folder, "pilots": [template], "unmatched_timeout": "never"}
        with pilotage.Session(config) as session:
            saboteur = Saboteur(session, seed, pause)
            saboteur.start()
            try:
                memory = work_through(session, count, seed)
            finally:
                saboteur.done.set()
                saboteur.join()
            family = set(me.children(recursive=True)) - elders
    until(lambda: not any(process.is_running() for process in family), 10)
    gc.collect()
    assert me.num_fds() <= descriptors, f"{me.num_fds() - descriptors} descriptors are left"
    assert not (left := set(os.listdir("/dev/shm")) - segments), f"segments are left: {left}"
    growth = statistics.median(memory[-10:]) / statistics.median(memory[10:20])
    assert growth < GROWTH_ALLOWED, f"the driver's memory grew {growth:.2f} times"
    print(f"{count:,} right results on {len(session.pilots)} pilots; memory x{growth:.2f}")
    print(f"Faults: {dict(saboteur.deeds)}")


def fill_the_disk():
    """Running pilots go on, and a new one is refused with the cause."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)
        try:
            with pilotage.Session({"directory": folder}) as session:
                session.submit_pilot(cores=2).wait(HANG_SECONDS)
                with contextlib.suppress(OSError), open(f"{folder}/ballast", "wb") as ballast:
                    ballast.write(bytes(2**21))
                assert list(session.executor("backfill").map(abs, range(5000))) == [*range(5000)]
                with pytest.raises(pilotage.SubmitError, match="No space left") as refusal:
                    session.submit_pilot(cores=1)
        finally:
            subprocess.run(["umount", folder], check=True)
    print(f"A full disk: {refusal.value}")


def cut_the_link():
    """Loopback goes down, in this namespace alone, under a task that must not be repeated."""
    with pilotage.Session({}) as session:
        pilot = session.submit_pilot(cores=1)
        future = session.executor().options(restarts=0).submit(time.sleep, 3600)
        until(future.running)
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        try:
            with pytest.raises(pilotage.PilotLostError) as loss:
                future.result(HANG_SECONDS)
            until(lambda: is_gone(int(pilot.job_id)))
        finally:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print(f"A cut link: {loss.value}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=1.0, help="mean seconds between faults")
    options = parser.parse_args()
    logging.getLogger("pilotage").setLevel(logging.ERROR)
    assert list(psutil.net_if_addrs()) == ["lo"], "run this with `make soak`"
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)  # Ours alone.
    soak(options.tasks, options.seed, options.pause)
    fill_the_disk()
    cut_the_link()
