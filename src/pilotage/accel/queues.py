"""What OpenCL and CUDA share: in-order queues, tied by events where groups overlap.

A command is one launch, which ends when all its cores have. Its leader writes the report.
"""

import abc
import ctypes
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pilotage.accel.command import MAX_ARGS, MAX_BUFFERS, Command, Group

_WORDS = struct.Struct(f"=2I{4 * MAX_ARGS}s")
_PAIRS = struct.Struct(f"={_WORDS.size // 8}Q")
#: The number of a kernel's 64-bit parameters, which follow its report and its buffers.
SCALARS = MAX_BUFFERS + _WORDS.size // 8
_SHORTEST_NAP, _LONGEST_NAP = 1e-5, 2e-3


class Memory(NamedTuple):
    #: The driver's buffer, or ``None`` for no bytes at all.
    buffer: Any
    size: int


class Flight(NamedTuple):
    command: Command
    #: The driver's event, for after the report has reached the host.
    event: Any
    report: Any


class QueuedBackend(abc.ABC):
    # A command that runs on cannot be ended, and its first launch may include a compilation.
    grace_seconds = 5.0
    driver_errors: tuple[type[Exception], ...]

    def __init__(self, origin: int) -> None:
        self._origin = origin
        self._flights: dict[Group, deque[Flight]] = {}
        self._last_news = 0.0

    @abc.abstractmethod
    def _enqueue(
        self, command: Command, buffers: list[Any], scalars: list[int], after: list[Any]
    ) -> Flight:
        """Launch on the group's queue, once the events in ``after`` have happened."""

    @abc.abstractmethod
    def _report_of(self, flight: Flight) -> tuple[int, int] | None:
        """Whether the leader answered, and its word. ``None`` while the command runs."""

    def launch(self, command: Command) -> None:
        self.collect()
        first, count = command.group
        after = [
            flights[-1].event
            for (start, size), flights in self._flights.items()
            if (start, size) != command.group and start < first + count and first < start + size
        ]
        memory = [*command.buffers, *[Memory(None, 0)] * (MAX_BUFFERS - len(command.buffers))]
        words = _PAIRS.unpack(_WORDS.pack(self._origin + first, count, command.args))
        scalars = [*(each.size for each in memory), *words]
        try:
            flight = self._enqueue(command, [each.buffer for each in memory], scalars, after)
        except self.driver_errors as error:
            command.outcome = f"the driver refused it: {error}"
        else:
            self._flights.setdefault(command.group, deque()).append(flight)
            self._last_news = time.monotonic()

    def collect(self) -> None:
        for group, flights in list(self._flights.items()):
            while flights and self._settle(flights[0]):
                flights.popleft()
                self._last_news = time.monotonic()
            if not flights:
                del self._flights[group]

    def watch(self, command: Command | None) -> Callable[[float], None]:
        # The drivers' own waits have no timeout. Polling adds at most an eighth to a wait.
        nap = min(max((time.monotonic() - self._last_news) / 8, _SHORTEST_NAP), _LONGEST_NAP)
        return lambda seconds: time.sleep(min(seconds, nap))

    def abandon(self, run: object | None, reason: str) -> None:
        for flights in self._flights.values():
            for command, _, _ in flights:
                if command.outcome is None and (run is None or command.run is run):
                    command.outcome = f"it had not finished when {reason}, and may still run."
        if self._flights and run is None:
            # To free what a running command uses is to wait for it, perhaps for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _settle(self, flight: Flight) -> bool:
        command = flight.command
        try:
            report = self._report_of(flight)
        except self.driver_errors as error:
            command.outcome = command.outcome or f"the driver reports: {error}"
            return True
        if report and command.outcome is None:
            command.finish(*report)
        return report is not None
