"""Counting the cores of a node's devices, in a child, so that the agent loads no driver."""

import os
import subprocess
import sys
from collections.abc import Iterable

from pilotage.accel.backend import open_backend
from pilotage.errors import PilotageError, describe_exit

_TIMEOUT_SECONDS = 120


def count_cores(kinds: Iterable[str], gpu: str | None = None) -> dict[str, int]:
    """The number of cores of each device but ``host``. If given, only ``gpu`` is visible."""
    environment = dict(os.environ) | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
    return {kind: _count(kind, environment) for kind in kinds if kind != "host"}


def _count(kind: str, environment: dict[str, str]) -> int:
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-m", __name__, kind],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        reason = f"It did not answer within {_TIMEOUT_SECONDS} s."
    else:
        if probe.returncode == 0:
            return int(probe.stdout.split()[-1])
        reason = probe.stderr.strip()[-2000:] or f"The probe {describe_exit(probe.returncode)}."
    raise PilotageError(f"The pilot lists {kind!r} in accelerators, and cannot open it. {reason}")


if __name__ == "__main__":
    try:
        print(open_backend(sys.argv[1], None, 0).cores)
    except PilotageError as error:
        sys.exit(str(error))
