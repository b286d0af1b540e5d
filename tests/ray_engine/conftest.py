import socket

import pytest
from ray_helpers import modest_ray, users_ray


def pytest_collection_modifyitems():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("These tests start Ray. Run them with `make test-ray`.")


@pytest.fixture(scope="session", autouse=True)
def ray_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        modest_ray(patch, tmp_path_factory.mktemp("home"))
        yield


@pytest.fixture(scope="module")
def running_ray():
    """The user's own cluster: two CPUs, and two GPUs that Ray takes on trust."""
    with users_ray(num_cpus=2, num_gpus=2) as ray:
        yield ray
