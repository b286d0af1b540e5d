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
        self._comm = self._world.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        self._votes = array("i", [0])
        self._tasks = 0
        self._unreceived: list[MPI.Request] = []

    def meet(self) -> None:
        poll(self._comm.Ibarrier().Test)

    def post(self, message: object, rank: int) -> None:
        """Send a message that the rank may take during this task, or else at its end."""
        self._unreceived.append(self._comm.issend(message, rank))

    def take(self) -> Any:
        """Wait for a message that was posted to this rank."""
        poll(self._comm.Iprobe)
        return self._comm.recv()

    def end_task(self, on_message: Callable[[Any], None]) -> None:
        """Wait for every rank to have finished, and for every message to have been taken."""

        def wait_for(done: Callable[[], bool]) -> None:
            def step() -> bool:
                while self._comm.Iprobe():
                    on_message(self._comm.recv())
                return done()

            poll(step)

        while self._unreceived:
            wait_for(self._unreceived.pop().Test)
        wait_for(self._comm.Ibarrier().Test)

    def share(self, message: object) -> Any:
        """Rank 0's message."""
        self.meet()
        return pkl5.Intracomm(self._comm).bcast(message)  # It copies no large buffer.

    def highest(self, vote: int) -> int:
        self._votes[0] = vote
        poll(self._comm.Iallreduce(MPI.IN_PLACE, self._votes, MPI.MAX).Test)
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
