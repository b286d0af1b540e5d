"""What can go wrong with a program or a device."""

from pilotage.errors import PilotageError


class ProgramError(PilotageError):
    """A program could not be compiled or loaded."""


class KernelError(PilotageError):
    """A command crashed, or was ended before it had finished."""


class ClosedError(PilotageError, RuntimeError):
    """A run was used after ``stop``, or a device after ``close``."""
