"""Groups of adjacent cores that run one C source, on the host, OpenCL or CUDA, under a leader."""

from pilotage.accel.device import open
from pilotage.accel.errors import KernelError, ProgramError
from pilotage.accel.program import Program

__all__ = ["KernelError", "Program", "ProgramError", "open"]
