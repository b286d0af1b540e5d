"""``python -m benchmarks [NAME...]``: these benchmarks, or all, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

SUPPORT = {"contenders", "harness", "trial"}


def main():
    found = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
    for name in sys.argv[1:] or [name for name in found if name not in SUPPORT]:
        print(f"\n===== {name} =====", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


if __name__ == "__main__":
    main()
