import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, tar, write
from support.cluster import PUPPET


@pytest.mark.ray
def test_load_list_invoke_and_unload_during_a_request(cluster, s3, tmp_path):
    packed = tar(
        tmp_path / "a.tar.gz", {"code/inference.py": Path(PUPPET, "code/inference.py").read_text()}
    )
    s3.upload_file(str(packed), "models", "team/a.tar.gz")
    order = {"model_name": "added", "url": "s3://models/team/a.tar.gz"}
    assert cluster.post("/models", order).json == {"status": "Workers scaled"}
    assert cluster.post("/models", order).status == 409
    assert cluster.invoke("added", {"ask": "USUAL"}).json == "given"  # From `default_args`.
    assert (
        cluster.post("/invocations", {}, {"X-Amzn-SageMaker-Target-Model": "team/a.tar.gz"}).json
        == {}
    )

    names, token = [], "0"
    while token:
        page = cluster.get(f"/models?limit=1&next_page_token={token}").json
        names += [each["modelName"] for each in page["models"]]
        token = page.get("nextPageToken")
    assert names == sorted(names)
    assert {"added", "puppet"} <= set(names)

    slow = {"touch": str(tmp_path / "began"), "gate": str(tmp_path / "go")}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(cluster.invoke, "added", slow)
        eventually((tmp_path / "began").exists)
        unloading = pool.submit(cluster.send, "DELETE", "/models/added")
        eventually(lambda: not cluster.model("added"))
        (tmp_path / "go").touch()
        assert running.result().json == slow
        assert unloading.result().json == {"status": 'Model "added" unregistered'}
    assert (
        cluster.invoke("added", {}).status == cluster.send("DELETE", "/models/added").status == 404
    )


@pytest.mark.ray
def test_refused_loads(cluster):
    allowed = write(cluster.folder / "allowed", {"bad/inference.py": "import nothing_like_it"})
    shutil.copytree(PUPPET, allowed / "good", dirs_exist_ok=True)
    for order, status, message in [
        ({"model_name": "x", "url": PUPPET}, 403, "allow_sources"),
        ({"model_name": "x"}, 400, "url"),
        ({"model_name": "ingress", "url": f"{allowed}/good"}, 409, "taken"),
        ({"model_name": "x", "url": f"{allowed}/none"}, 404, "does not exist"),
        ({"model_name": "x", "url": f"{allowed}/bad"}, 500, "nothing_like_it"),
    ]:
        answer = cluster.post("/models", order)
        assert (answer.status, message in answer.text) == (status, True), answer.text
    assert cluster.send("DELETE", "/models/puppet").status == 403
    eventually(lambda: not cluster.model("x"))
