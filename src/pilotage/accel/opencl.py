"""The ``opencl`` back end: a work-group for each core, whose number is a label and not a unit."""

import functools
import warnings
from typing import Any

import numpy as np
import pyopencl as cl

from pilotage.accel.command import MAX_BUFFERS, Command
from pilotage.accel.errors import KernelError, ProgramError
from pilotage.accel.queues import SCALARS, Flight, Memory, QueuedBackend
from pilotage.accel.source import ENTRY, with_header
from pilotage.errors import PilotageError

_PREFERENCE = cl.device_type.GPU, cl.device_type.ACCELERATOR
_TRIAL = "PT_HANDLER(trial) { pt_result(core, core->me); }"
_PARAMETERS = [*[None] * (1 + MAX_BUFFERS), *[np.uint64] * SCALARS]


class OpenCLBackend(QueuedBackend):
    driver_errors = cl.Error, KernelError

    def __init__(self, cores: int | None, origin: int) -> None:
        super().__init__(origin)
        self._context = _working_context()
        self.cores: int = cores or self._context.devices[0].max_compute_units
        self._transfers = cl.CommandQueue(self._context)
        #: By leader. Groups that have one in common overlap, so they must take turns anyway.
        self._queues: dict[int, tuple[cl.CommandQueue, cl.Buffer]] = {}

    def confine_process(self) -> None:
        """OpenCL has no current queue, so other libraries cannot be steered."""

    def compile(self, name: str, text: str) -> dict[str, cl.Kernel]:
        try:
            program = _build(self._context, text)
        except ProgramError as error:
            raise ProgramError(f"OpenCL could not build {name!r}:\n{error}") from None
        entries = {}
        for symbol in program.kernel_names.split(";"):
            if symbol.startswith(ENTRY):
                kernel = entries[symbol.removeprefix(ENTRY)] = cl.Kernel(program, symbol)
                kernel.set_scalar_arg_dtypes(_PARAMETERS)
        return entries

    def upload(self, data: memoryview) -> Memory:
        if not data:
            return Memory(None, 0)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        try:
            return Memory(cl.Buffer(self._context, flags, hostbuf=data), len(data))
        except cl.Error as error:
            raise MemoryError(f"The opencl device cannot hold {len(data)} bytes: {error}") from None

    def download(self, memory: Memory, into: memoryview) -> None:
        if memory.size:
            cl.enqueue_copy(self._transfers, into, memory.buffer)

    def _enqueue(
        self, command: Command, buffers: list[Any], scalars: list[int], after: list[Any]
    ) -> Flight:
        report = np.empty(2, np.uint32)
        leader, count = command.group
        if leader not in self._queues:
            written = cl.Buffer(self._context, cl.mem_flags.WRITE_ONLY, report.nbytes)
            self._queues[leader] = cl.CommandQueue(self._context), written
        queue, written = self._queues[leader]
        command.entry(queue, (count,), (1,), written, *buffers, *scalars, wait_for=after)
        event = cl.enqueue_copy(queue, report, written, is_blocking=False)
        queue.flush()
        return Flight(command, event, report)

    def _report_of(self, flight: Flight) -> tuple[int, int] | None:
        status = flight.event.command_execution_status
        if status < 0:
            raise KernelError(f"OpenCL error {status}.")
        if status != cl.command_execution_status.COMPLETE:
            return None
        return int(flight.report[0]), int(flight.report[1])


@functools.cache
def _working_context() -> cl.Context:
    """The best device that builds a kernel. Some drivers list a device that builds none."""
    refusals = []
    for device in sorted(_devices(), key=lambda d: [not d.type & kind for kind in _PREFERENCE]):
        try:
            context = cl.Context([device])
            _build(context, _TRIAL)
        except (cl.Error, ProgramError) as error:
            refusals.append(f"\n{device.name}: {error}")
        else:
            return context
    raise PilotageError(
        "There is no OpenCL device that can build a kernel. Install your device's OpenCL driver, "
        f"or PoCL (pocl-opencl-icd) to use the CPU.{''.join(refusals)}"
    )


def _devices() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    devices = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:  # It has none.
            continue
    return devices


def _build(context: cl.Context, text: str) -> cl.Program:
    program = cl.Program(context, with_header(text))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            program.build()
        except cl.Error as error:
            raise ProgramError(str(error)) from None
    return program
