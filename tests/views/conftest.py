import pytest

import pilotage


@pytest.fixture
def own_state(tmp_path, monkeypatch):
    """A state folder in which no other test's run is live."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "pilotage"


@pytest.fixture
def recorded(tmp_path):
    """A bare executor of two cores, whose record is kept in ``tmp_path / "run"``."""
    with pilotage.Executor(2, config={"directory": tmp_path / "run"}) as executor:
        yield executor
        executor.session.close()
