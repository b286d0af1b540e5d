"""A group gives one result, its leader's. Run as ``python leader.py [host|opencl|cuda]``."""

import sys
from pathlib import Path

from pilotage import accel

program = accel.Program("leader", source=Path(__file__).with_name("leader.c"))

with accel.open(sys.argv[1] if sys.argv[1:] else "host", cores=16) as device:
    run = device.load(program)

    everyone = run.wait(run.submit("everyone", group=(5, 4), result=True), timeout=60)
    print(f"When all of cores 5 to 8 answer, the result is {everyone.result}")

    handles = [run.submit("only_one", group=(5, 4), args=[rank], result=True) for rank in range(4)]
    results = [event.result for event in run.wait(handles, timeout=60)]
    print(f"When ranks 0 to 3 answer in turn, the results are {results}")
    run.stop()

assert (everyone.result, results) == (5, [5, 0, 0, 0])
