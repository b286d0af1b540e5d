"""The ``cuda`` back end. Experimental: its kernels compile, but it has not run on real hardware.

The GPU's multiprocessors are split, once, into the smallest parts that the driver allows, and each
part is a core. A group is a green context over its cores' parts, and a command is a launch on that
context's stream, with a block for each core.
"""

import ctypes
import importlib.util
import re
from typing import Any

import numpy as np
from cuda import core
from cuda.bindings import driver

from pilotage.accel.command import Command, Group
from pilotage.accel.errors import ProgramError
from pilotage.accel.queues import Flight, Memory, QueuedBackend
from pilotage.accel.source import ENTRY, with_header
from pilotage.errors import PilotageError

_SECTION = re.compile(rb"\.text\.%b(\w+)\0" % ENTRY.encode())
_Report = ctypes.c_uint32 * 2
_REPORTS_AT_ONCE = 512
#: Each green context takes memory on the GPU, so past this many the idle ones are let go.
_MAX_CONTEXTS = 32


def compile_cubin(name: str, text: str, arch: str) -> tuple[Any, set[str]]:
    """Object code for an architecture such as ``sm_90``, and its handlers. This needs no GPU."""
    options = core.ProgramOptions(arch=arch, std="c++17", device_as_default_execution_space=True)
    try:
        code = core.Program(with_header(text), "c++", options).compile("cubin")
    except (core.CUDAError, RuntimeError) as error:
        raise ProgramError(f"NVRTC could not build {name!r}:\n{error}".rstrip("\0\n")) from None
    return code, {handler.decode() for handler in _SECTION.findall(bytes(code.code))}


class CudaBackend(QueuedBackend):
    driver_errors = core.CUDAError, RuntimeError

    def __init__(self, cores: int | None, origin: int) -> None:
        super().__init__(origin)
        try:
            self._device = core.Device()
            self._device.set_current()
            self._parts = _split(self._device.resources.sm)
            self._transfers = self._device.create_stream()
        except (*self.driver_errors, ValueError) as error:
            raise PilotageError(
                "There is no CUDA device to open. It takes a visible NVIDIA GPU, and a driver "
                f"with green contexts (CUDA 12.4 or later). The driver's answer: {error}"
            ) from error
        self.cores = cores or len(self._parts)
        self._streams: dict[Group, tuple[Any, Any]] = {}
        self._report_pages: list[Any] = []
        self._free_reports: list[int] = []

    def confine_process(self) -> None:
        """Make the green context current, and its stream that of CuPy and PyTorch."""
        context, stream = self._stream_of((0, self.cores))
        self._device.set_current(context)
        if importlib.util.find_spec("cupy"):
            import cupy

            wrap = getattr(cupy.cuda.Stream, "from_external", None)
            (wrap(stream) if wrap else cupy.cuda.ExternalStream(int(stream.handle))).use()
        if importlib.util.find_spec("torch"):
            import torch

            if torch.cuda.is_available():
                torch.cuda.set_stream(torch.cuda.ExternalStream(int(stream.handle)))

    def compile(self, name: str, text: str) -> dict[str, Any]:
        self._enter()
        code, handlers = compile_cubin(name, text, f"sm_{self._device.arch}")
        return {handler: code.get_kernel(ENTRY + handler) for handler in handlers}

    def upload(self, data: memoryview) -> Memory:
        if not data:
            return Memory(None, 0)
        self._enter()
        buffer = self._device.allocate(len(data), stream=self._transfers)
        self._copy(_borrow(data), buffer)
        return Memory(buffer, len(data))

    def download(self, memory: Memory, into: memoryview) -> None:
        if memory.size:
            self._enter()
            self._copy(memory.buffer, _borrow(into))

    def _enqueue(
        self, command: Command, buffers: list[Any], scalars: list[int], after: list[Any]
    ) -> Flight:
        self._enter()
        _, stream = self._stream_of(command.group)
        for event in after:
            stream.wait(event)
        report = self._take_report()
        # cuda.core passes a plain int as a pointer.
        pointers = [report, *(0 if buffer is None else int(buffer.handle) for buffer in buffers)]
        config = core.LaunchConfig(grid=command.group[1], block=1)
        core.launch(stream, config, command.entry, *pointers, *map(ctypes.c_uint64, scalars))
        return Flight(command, stream.record(), report)

    def _report_of(self, flight: Flight) -> tuple[int, int] | None:
        if not flight.event.is_done:
            return None
        answered, word = _Report.from_address(flight.report)
        self._free_reports.append(flight.report)
        return answered, word

    def _enter(self) -> None:
        """Give a new thread a context. One that it has, such as a task's green one, stays."""
        if not int(driver.cuCtxGetCurrent()[1] or 0):
            self._device.set_current()

    def _stream_of(self, group: Group) -> tuple[Any, Any]:
        if group not in self._streams:
            if len(self._streams) >= _MAX_CONTEXTS:
                self._streams = {g: kept for g, kept in self._streams.items() if g in self._flights}
            first = self._origin + group[0]
            numbers = {number % len(self._parts) for number in range(first, first + group[1])}
            options = core.ContextOptions(resources=[self._parts[n] for n in sorted(numbers)])
            context = self._device.create_context(options)
            self._streams[group] = context, context.create_stream()
        return self._streams[group]

    def _take_report(self) -> int:
        """An address in pinned memory, which the leader writes and the host reads in place."""
        if not self._free_reports:
            size = ctypes.sizeof(_Report)
            page = core.LegacyPinnedMemoryResource().allocate(size * _REPORTS_AT_ONCE)
            self._report_pages.append(page)
            self._free_reports += range(int(page.handle), int(page.handle) + page.size, size)
        return self._free_reports.pop()

    def _copy(self, source: Any, target: Any) -> None:
        target.copy_from(source, stream=self._transfers)
        self._transfers.sync()


def _split(multiprocessors: Any) -> list[Any]:
    """As many equal parts as the GPU's layout allows. Only parts of one split are disjoint."""
    step = max(multiprocessors.min_partition_size, multiprocessors.coscheduled_alignment, 2)
    for count in range(multiprocessors.sm_count // step, 1, -1):
        try:
            return list(multiprocessors.split(core.SMResourceOptions(count=[step] * count))[0])
        except core.CUDAError:
            continue
    return list(multiprocessors.split(core.SMResourceOptions(count=step))[0])


def _borrow(data: memoryview) -> Any:
    """A buffer that points at host memory, for the length of one copy."""
    return core.Buffer.from_handle(np.frombuffer(data, np.uint8).ctypes.data, len(data))
