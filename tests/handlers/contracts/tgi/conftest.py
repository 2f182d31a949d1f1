import shutil

import pytest
from support import tgi


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return tgi.model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.fixture
def serve(load, llama):
    def serve(version="3.0.1", source=llama, **env):
        env = {"HF_MODEL_ID": "/opt/ml/model", "OMP_NUM_THREADS": "1", **env}
        return load(source, image=tgi.image(version), env=env)

    return serve
