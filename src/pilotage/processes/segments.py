"""Shared memory that MPI libraries leave behind when their ranks are killed."""

import contextlib
import fcntl
import os
import signal
import sys

_FOLDER = "/dev/shm"
#: MPICH's, then Open MPI's.
_PREFIXES = ("mpich_shm_", "mpich_vci_", "vader_segment.", "sm_segment.")


def remove_abandoned_segments(since: float, folder: str = _FOLDER) -> None:
    """Remove those of this user's that were made after that time, and that no process holds."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(_PREFIXES):
                with contextlib.suppress(OSError):
                    _remove_if_abandoned(os.path.join(folder, name), since)


def _remove_if_abandoned(path: str, since: float) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and status.st_ctime >= since:
            # The kernel refuses a write lease on a file that anyone else has open or mapped. It
            # signals the holder if somebody opens it meanwhile, hence a signal that does nothing.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)
