"""Pilotage and its peers, each with two workers and its tuned settings, behind one interface."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

WORKERS = 2


def _results(futures):
    return [future.result() for future in futures]


class Contender(NamedTuple):
    submit: Callable
    gather: Callable = _results
    #: Its own way to run a command, if it has one.
    run: Callable | None = None

    def command(self, argv):
        return self.run(argv) if self.run else self.submit(subprocess.call, argv)


@contextlib.contextmanager
def pilotage_bare():
    import pilotage

    with pilotage.Executor(WORKERS) as executor:
        yield Contender(executor.submit, run=executor.run)


@contextlib.contextmanager
def pilotage_tls():
    import pilotage

    with pilotage.Executor(config={"pilots": [{"cores": WORKERS}]}) as executor:
        yield Contender(executor.submit, run=executor.run)


@contextlib.contextmanager
def process_pool():
    import concurrent.futures
    import multiprocessing

    fork = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(WORKERS, fork) as executor:
        yield Contender(executor.submit)


@contextlib.contextmanager
def loky_pool():
    import loky

    with loky.ProcessPoolExecutor(WORKERS) as executor:
        yield Contender(executor.submit)


@contextlib.contextmanager
def dask_cluster():
    import functools

    import dask
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.worker-saturation": "inf"}),
        LocalCluster(n_workers=WORKERS, **options) as cluster,
        Client(cluster) as client,
    ):
        yield Contender(functools.partial(client.submit, pure=False), client.gather)


@contextlib.contextmanager
def ray_cluster():
    import functools
    import os

    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
    remote = functools.cache(ray.remote)
    try:
        yield Contender(lambda function, *args: remote(function).remote(*args), ray.get)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def parsl_htex():
    import functools

    import parsl

    htex = parsl.HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=WORKERS, prefetch_capacity=64, encrypted=False
    )
    with tempfile.TemporaryDirectory() as folder:
        config = parsl.Config([htex], run_dir=folder, strategy_period=0.1, initialize_logging=False)
        app = functools.cache(parsl.python_app)
        with parsl.load(config):
            yield Contender(lambda function, *args: app(function)(*args))


@contextlib.contextmanager
def executorlib_block():
    import executorlib

    options = {"block_allocation": True, "disable_dependencies": True, "hostname_localhost": True}
    with executorlib.SingleNodeExecutor(max_workers=WORKERS, **options) as executor:
        yield Contender(executor.submit)


BARE, TLS, POOL = "Pilotage, bare", "Pilotage, over TLS", "ProcessPoolExecutor"
OURS = {BARE: pilotage_bare, TLS: pilotage_tls}
PEERS = {
    POOL: process_pool,
    "loky": loky_pool,
    "Dask": dask_cluster,
    "Ray": ray_cluster,
    "Parsl": parsl_htex,
    "executorlib": executorlib_block,
}
