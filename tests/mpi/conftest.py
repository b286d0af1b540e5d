import pytest

import pilotage
from helpers import Gate


@pytest.fixture(scope="module")
def ex():
    with pilotage.Executor(4) as executor:
        yield executor


@pytest.fixture
def gate(tmp_path):
    """It opens after the test, so that a failure holds up no other test."""
    gate = Gate(tmp_path)
    yield gate
    gate.open()
