import pytest
from support import lmi, tgi


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return tgi.model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def own(llama):
    return tgi.Reference(llama)


@pytest.fixture
def serve(load, llama):
    def serve(release, source=llama, **options):
        env = {f"OPTION_{name.upper()}": value for name, value in options.items()}
        args = {"image": lmi.image(release)} if release else {"contract": "lmi"}
        return load(source, env={"OMP_NUM_THREADS": "1", **env}, **args)

    return serve
