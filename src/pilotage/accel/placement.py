"""Which cores a command gets, and when. No I/O.

Each core runs its commands in the order of submission. A command that names its cores is queued
on them at once. One that gives a size waits here, in order, for the lowest run of free cores. If
it still waits when a later command names its cores, it cannot be left to choose after that one, so
it is queued on the cores that were given work longest ago.

To hand out a long stream one command at a time would cost a round trip for each. So when many wait,
a run that comes free takes several, fewer as the stream nears its end.
"""

from collections import deque
from collections.abc import Callable

from pilotage.accel.command import Command, Group

#: Up to this many waiting commands, each gets a free run to itself.
FEW = 64


class Placement:
    def __init__(self, cores: int, launch: Callable[[Command], None]) -> None:
        self._cores = cores
        self._launch = launch
        #: The last command of each group, oldest first. A group's commands finish in order.
        self._latest: dict[Group, Command] = {}
        self.waiting: deque[Command] = deque()

    def start(self, command: Command) -> None:
        """Queue a command on the cores that it names."""
        while self.waiting:
            self._start_next(self._least_recent(self.waiting[0].group[1], command.group))
        self._start(command)

    def advance(self) -> None:
        """Start the waiting commands for which there are free cores."""
        free = (1 << self._cores) - 1
        for command in self.unfinished():
            free &= ~_bits(command.group)
        while self.waiting:
            count, starts = self.waiting[0].group[1], free
            for _ in range(count - 1):
                starts &= starts >> 1
            if not starts:
                return
            group = (starts & -starts).bit_length() - 1, count
            free &= ~_bits(group)
            self._start_share(group)

    def unfinished(self) -> list[Command]:
        """The last command of each busy group."""
        self._latest = {g: last for g, last in self._latest.items() if last.outcome is None}
        return list(self._latest.values())

    def _start_share(self, group: Group) -> None:
        waiting, count = self.waiting, group[1]
        entry = waiting[0].entry
        share = 1 + max(0, len(waiting) - FEW) // (2 * (self._cores // count))
        while share and waiting[0].entry is entry and waiting[0].group[1] == count:
            self._start_next(group)
            share -= 1

    def _start_next(self, group: Group) -> None:
        command = self.waiting[0]
        command.group = group
        try:
            del self.waiting[0]
            self._start(command)
        except BaseException as error:  # Such as Ctrl-C. Nothing else would ever end its wait.
            command.outcome = f"{error!r} came as it was being started, and it may not have run."
            raise

    def _start(self, command: Command) -> None:
        self._launch(command)
        if command.outcome is None:
            self._latest.pop(command.group, None)
            self._latest[command.group] = command

    def _least_recent(self, count: int, avoid: Group) -> Group:
        recency = [0] * self._cores
        for age, (first, size) in enumerate([*(c.group for c in self.unfinished()), avoid], 1):
            recency[first : first + size] = [age] * size
        places = range(self._cores - count + 1)
        return min(places, key=lambda first: max(recency[first : first + count])), count


def _bits(group: Group) -> int:
    return ((1 << group[1]) - 1) << group[0]
