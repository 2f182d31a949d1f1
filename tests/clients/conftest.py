import pytest
from support import eventually, hosting, notebook, releases, trained, write


@pytest.fixture(scope="session")
def estimators(s3, tmp_path_factory):
    return trained.by_release(s3, trained.SKLEARN, tmp_path_factory.mktemp("estimators"))


@pytest.fixture(scope="module")
def url(cluster):
    return f"http://127.0.0.1:{cluster.port}"


@pytest.fixture(scope="module")
def notebook_of(url, s3, tmp_path_factory):
    """Opens an SDK's notebook, whose folder has a script for scikit-learn."""

    def notebook_of(sdk, **variables):
        folder = write(tmp_path_factory.mktemp(sdk), {"code/inference.py": trained.SKLEARN_SCRIPT})
        # The models' packages come from the tests' cache, which their `env` must name.
        names = {"role": hosting.ROLE, "machine": "ml.m5.large", "env": releases.PIP}
        return notebook.opened(sdk, url, folder, names, variables)

    return notebook_of


@pytest.fixture
def aws(url):
    """boto3, to check what an SDK did. The endpoints that a test leaves are deleted after it."""
    account = hosting.Account(url)

    def statuses():
        found = account.client.get_paginator("list_endpoints").paginate().search("Endpoints")
        return {each["EndpointName"]: each["EndpointStatus"] for each in found}

    def is_clean():
        left = {name: status for name, status in statuses().items() if name.startswith("sdk")}
        for name in (name for name, status in left.items() if status in ("InService", "Failed")):
            account.client.delete_endpoint(EndpointName=name)
        return not left

    yield account
    eventually(is_clean, explain=statuses)
