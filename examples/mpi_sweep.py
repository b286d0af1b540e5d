"""Sweep an MPI solver over a parameter: each value is one task, on two ranks.

The solver finds the temperature along a rod whose ends are held at 0, which is heated evenly and
loses heat at the rate k:  -u'' + k²u = 1.  Each rank holds a piece of the rod, and they solve the
finite-difference equations together by conjugate gradients.
"""

import math

import numpy as np

import pilotage

POINTS = 201


@pilotage.needs(mpi_ranks=2)
def solve(k):
    """The highest temperature, and the iterations that it took."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    left = world.rank - 1 if world.rank > 0 else MPI.PROC_NULL
    right = world.rank + 1 if world.rank < world.size - 1 else MPI.PROC_NULL

    def operator(u):
        wide = np.pad(u, 1)  # With a point of each neighbour's, or the 0 at the rod's end.
        world.Sendrecv(u[-1:], right, recvbuf=wide[:1], source=left)
        world.Sendrecv(u[:1], left, recvbuf=wide[-1:], source=right)
        return (2 * u - wide[:-2] - wide[2:]) * (POINTS + 1) ** 2 + k**2 * u

    residual = np.array_split(np.ones(POINTS), world.size)[world.rank]
    u, direction = np.zeros_like(residual), residual.copy()
    error, iterations = world.allreduce(residual @ residual), 0
    while error > 1e-16:
        image = operator(direction)
        step = error / world.allreduce(direction @ image)
        u += step * direction
        residual -= step * image
        previous, error = error, world.allreduce(residual @ residual)
        direction = residual + error / previous * direction
        iterations += 1
    return world.allreduce(u.max(), MPI.MAX), iterations


rates = [0.5, 1, 2, 4, 8]
with pilotage.Executor(4) as ex:
    for k, (peak, iterations) in zip(rates, ex.map(solve, rates), strict=True):
        exact = (1 - 1 / math.cosh(k / 2)) / k**2
        print(f"k = {k:3}: peak {peak:.6f} (exact {exact:.6f}) after {iterations} iterations")
        assert math.isclose(peak, exact, rel_tol=1e-4)
