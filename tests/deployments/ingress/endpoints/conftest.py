import pytest
from support.faulty_s3 import FaultyS3
from support.ingress_alone import IngressAlone


@pytest.fixture(scope="module")
def storage(s3):
    with FaultyS3() as storage:
        yield storage


@pytest.fixture
def ingress(storage, monkeypatch, tmp_path):
    ingress = IngressAlone(monkeypatch, tmp_path)
    yield ingress
    ingress.kill(storage.heal)
    storage.heal()
    storage.calls.clear()
