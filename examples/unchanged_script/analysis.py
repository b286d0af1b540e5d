"""A Dask script that has never heard of Pilotage. Only ``site.toml`` moves its steps.

    python analysis.py
    pilotage run --config site.toml analysis.py

Both give the same result. Each step also says what it had to work with.
"""

import os

import dask.array as da
import numpy as np


def integrate(block):
    """Each rank sums its share of a series for every element. Alone, one rank sums it all."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    powers = np.arange(world.rank, 40, world.size)
    if world.rank == 0:
        print(f"integrate: ranks={world.size}\n", end="")
    return world.allreduce((block[:, None] ** powers).sum(axis=1))


def smooth(block):
    """A matrix product, which uses as many threads as it is allowed."""
    print(f"smooth: threads={os.environ.get('OMP_NUM_THREADS', 'unset')}\n", end="")
    return np.full((len(block), len(block)), 1 / len(block)) @ block


x = da.linspace(0, 0.5, 1000, chunks=500)
series = x.map_blocks(integrate, meta=np.empty(0))
mean = series.map_blocks(smooth, meta=np.empty(0)).mean().compute()

expected = (1 / (1 - np.linspace(0, 0.5, 1000))).mean()
assert np.isclose(mean, expected), (mean, expected)
print(f"mean: {mean:.6f}")
