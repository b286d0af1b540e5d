"""A pytest plugin that runs Dask's own tests on a cluster: ``--cluster pilots`` or ``local``."""

import functools

import dask.array.utils
import pytest
from distributed import Client, LocalCluster

from pilotage_dask import PilotCluster


def pytest_addoption(parser):
    parser.addoption("--cluster", choices=["pilots", "local"], default="pilots")


def pytest_configure(config):
    # Left alone, assert_eq computes in the caller, and the cluster would be idle throughout.
    dask.array.utils.assert_eq = functools.partial(dask.array.utils.assert_eq, scheduler=None)


@pytest.fixture(scope="session", autouse=True)
def cluster(request):
    if request.config.getoption("--cluster") == "pilots":
        cluster = PilotCluster({"pilots": [{"cores": 2}]})
    else:
        cluster = LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster):
        yield
        assert cluster.scheduler.n_tasks > request.session.testscollected
