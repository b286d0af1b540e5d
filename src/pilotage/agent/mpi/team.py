"""How the ranks of a world keep in step, apart from tasks' messages and without spinning."""

import os
import time
from array import array
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from mpi4py.util import pkl5

#: A wait yields the CPU for this long, and then sleeps for a growing time, up to the second.
_SPIN_SECONDS, _MAX_NAP_SECONDS = 0.001, 0.05
#: MPICH can hold 2,048 communicators, and few tasks free those that they make.
_MAX_COMMUNICATORS = 512
_TASKS_PER_COUNT = 8


def poll(done: Callable[[], object]) -> None:
    """Wait for something that MPI's own waits would spin for."""
    if done():
        return
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 16, _MAX_NAP_SECONDS))


class Team:
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self.comm = pkl5.Intracomm(self._world.Dup())
        self.rank, self.size = self.comm.rank, self.comm.size
        self._votes = array("i", [0])
        self._tasks = 0

    def meet(self) -> None:
        poll(self.comm.Ibarrier().Test)

    def share(self, message: object) -> Any:
        """Rank 0's message."""
        self.meet()
        return self.comm.bcast(message)

    def highest(self, vote: int) -> int:
        self._votes[0] = vote
        poll(self.comm.Iallreduce(MPI.IN_PLACE, self._votes, MPI.MAX).Test)
        return self._votes[0]

    def is_soiled(self) -> bool:
        """Whether the task that every rank has just finished left something for the next."""
        self._tasks += 1
        if self._world.Iprobe():
            return True
        if self._tasks % _TASKS_PER_COUNT:
            return False
        # MPI does not say how many there are, but its libraries number them in their low bits.
        probe = MPI.COMM_SELF.Dup()
        number = probe.py2f() & 0xFFFFF
        probe.Free()
        return number > _MAX_COMMUNICATORS
