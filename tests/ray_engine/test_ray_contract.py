import pytest
from ray_helpers import users_ray

import pilotage
from executor_contract import *  # noqa: F403


@pytest.fixture(scope="module", params=["own head", "running cluster"])
def two_cores(request):
    if request.param == "own head":
        with pilotage.Executor(2, engine="ray") as executor:
            yield executor
    else:
        config = {"engine": "ray", "pilots": [{"site": "ray"}]}
        with users_ray(num_cpus=2), pilotage.Executor(config=config) as executor:
            yield executor
