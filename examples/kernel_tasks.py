"""A compiled kernel as an ordinary task, on groups of two cores that the pilot hands out."""

from pathlib import Path

import numpy as np

import pilotage
from pilotage import accel

program = accel.Program("leader", source=Path(__file__).with_name("leader.c"))
square = program.kernel("square", returns=0)
values = np.arange(4000, dtype="f4")

with pilotage.Executor(4) as ex:
    squares = np.concatenate(list(ex.options(core_group=2).map(square, np.split(values, 8))))

np.testing.assert_array_equal(squares, values**2)
print(f"Squared {len(squares)} values")
