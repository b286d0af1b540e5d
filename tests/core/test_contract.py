import pytest

import pilotage
from executor_contract import *  # noqa: F403


@pytest.fixture(scope="module", params=["in process", "over TLS"])
def two_cores(request):
    config = {"pilots": [{"cores": 2}]} if request.param == "over TLS" else None
    with pilotage.Executor(2, config=config) as executor:
        yield executor
