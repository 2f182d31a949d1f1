import pytest
from support import hosting


@pytest.fixture
def aws(tmp_path):
    with hosting.simulated(tmp_path / "state") as server:
        yield server
