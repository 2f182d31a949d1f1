"""Every contract over HTTP, side by side in one server."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import CSV, OFFLINE_PIP, SENTIMENT, close_to, eventually, local, neo, write
from support.cluster import Bare, model
from support.mx import linear
from support.wheels import wheel

pytestmark = pytest.mark.ray


def test_hugging_face_neo_and_mxnet_in_one_server(cluster, tmp_path):
    bodies = [
        {"inputs": "good " * (n + 1) + "but dull", "parameters": {"top_k": n % 2 + 1}}
        for n in range(24)
    ]
    with local.loaded(SENTIMENT, accelerate=False) as stock:
        expected = [stock(body).json for body in bodies]
    models = (
        model("text", SENTIMENT),
        model("trees", neo.trees(tmp_path / "neo")),
        model("mx", linear(tmp_path / "mx")),
    )
    with cluster.serving(*models):
        assert [cluster.model(m["name"])["contract"] for m in models] == [
            "huggingface",
            "neo",
            "mxnet",
        ]

        def call_all(n):
            assert cluster.invoke("text", bodies[n]).json == close_to(expected[n])
            assert cluster.invoke("text", "{").status == 400
            assert (
                float(cluster.invoke("trees", f"{n + 1},1,1", {"Content-Type": CSV}).text) == n + 6
            )
            assert cluster.invoke("mx", [[n, 1]]).json == [[n + 2]]

        list(ThreadPoolExecutor(24).map(call_all, range(24)))

        def batches():
            found = re.search(
                r'rehost_batch_size_count\{.*model="text".*\} ([\d.]+)', cluster.metrics()
            )
            return found and float(found[1])

        def counted():
            pattern = r'rehost_requests_total\{.*model="text".*\} ([\d.]+)'
            return sum(map(float, re.findall(pattern, cluster.metrics())))

        eventually(lambda: counted() == 48, 60)
        assert eventually(batches, 60) < 48


def test_each_model_sees_its_own_packages(cluster, tmp_path):
    for version in ("1.0", "2.0"):
        wheel(tmp_path / "wheels", "dial", version)
    wheel(tmp_path / "wheels", "ray", "1.13")
    code = "import dial, importlib.metadata as has\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return [dial.VERSION, has.version('ray')]"

    def pinned(name, pins):
        folder = write(tmp_path / name, {"code/inference.py": code, "code/requirements.txt": pins})
        return model(name, folder, env=OFFLINE_PIP | {"PIP_FIND_LINKS": str(tmp_path / "wheels")})

    with cluster.serving(
        pinned("one", "dial==1.0\nray==1.13"),
        pinned("two", "dial==2.0"),
        pinned("three", "dial==3.0"),
    ):
        assert cluster.invoke("one", {}).json == ["1.0", "1.13"]
        assert cluster.invoke("two", {}).json == ["2.0", "2.61.0"]
        assert re.search("dial==3.0.*requirements: skip", cluster.model("three")["lastError"])


def test_old_transformers_and_old_numpy_beside_the_new(cluster, tmp_path):
    old_numpy = write(
        linear(tmp_path), {"inference.py": "import numpy; assert numpy.__version__ == '1.23.5'"}
    )
    with cluster.serving(
        model("v4", SENTIMENT, requirements=["transformers==4.51.3"], env=OFFLINE_PIP),
        model("numpy1", old_numpy, requirements=["numpy==1.23.5"], env=OFFLINE_PIP),
    ):
        assert cluster.invoke("v4", {"inputs": "Lovely."}).json[0]["label"] == "POSITIVE"
        assert cluster.model("v4")["libraries"]["transformers"] == "4.51.3"
        assert cluster.invoke("numpy1", [[1, 2]]).json == [[5]]


def test_variables_stay_as_typed_though_ray_parses_the_config(cluster, tmp_path):
    code = "import os\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return [os.environ[n] for n in 'VN']"
    env = {"V": Bare("1.10"), "N": Bare("012345")}
    with cluster.serving(model("typed", write(tmp_path, {"inference.py": code}), env=env)):
        assert cluster.invoke("typed", {}).json == ["1.10", "012345"]
        assert len(cluster.model("typed")["version"]) == 24
