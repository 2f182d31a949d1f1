import pytest
from rehost.configs import ConfigError, ModelArgs, cortex
from support import write
from support.cortex import predictor, project


def read(tmp_path, *apis, name=None):
    return cortex.read(project(tmp_path, list(apis)) / "cortex.yaml", name, None)


def test_the_yaml_becomes_our_settings(tmp_path):
    entry = predictor(
        processes_per_replica=2,
        threads_per_process=4,
        env={"A": 1},
        image="some/image",
        server_side_batching={"max_batch_size": 4, "batch_interval": "0.1s"},
    )
    entry["compute"] = {"cpu": "1500m", "mem": "1Gi", "gpu": 1}
    entry["autoscaling"] = {
        "max_replicas": 3,
        "window": "1m30s",
        "max_replica_concurrency": 64,
        "upscale_tolerance": 0.1,
    }
    entry["networking"] = {"endpoint": "v1/classify", "api_gateway": "none"}
    api = read(tmp_path, entry)
    args = ModelArgs(source="x").with_defaults(api.settings)
    assert (args.cpus, args.memory_mb, args.gpus, args.max_queue) == (0.75, 512, 0.5, 32)
    assert (args.replicas.min, args.replicas.max, args.replicas.target, args.replicas.window_s) == (
        2,
        6,
        4,
        90,
    )
    assert (args.batch.max_size, args.batch.max_wait_ms, args.env, args.requirements) == (
        4,
        100,
        {"A": "1"},
        "skip",
    )
    assert api.endpoint == "/v1/classify"
    assert set(api.ignored) == {
        "predictor.image",
        "autoscaling.upscale_tolerance",
        "networking.api_gateway",
    }


def test_the_flask_era(tmp_path):
    api = read(
        tmp_path,
        {"kind": "deployment", "name": "shop"},
        predictor(kind="api", config={"waitress_threads": 7}),
    )
    assert (api.endpoint, api.threads, api.dialect.flask_errors) == ("/shop/api", 7, True)
    assert read(tmp_path, predictor(kind=None) | {"compute": {"min_replicas": 2}}).threads == 4


def test_nucleus(tmp_path):
    path = (
        write(tmp_path, {"n.yaml": "type: python\npath: h.py\nprocesses: 2\nmax_concurrency: 5"})
        / "n.yaml"
    )
    api = cortex.read(path, None, None)
    assert (api.style, api.settings["replicas"], api.settings["max_queue"]) == ("handler", 2, 5)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        *[
            ({"name": "a", "kind": kind}, kind)
            for kind in ("TrafficSplitter", "AsyncAPI", "TaskAPI")
        ],
        ({"name": "a", "kind": "RealtimeAPI", "pod": {}}, "containers"),
        (predictor() | {"compute": {"inf": 1}}, "Inferentia"),
        (predictor(protobuf_path="a.proto"), "gRPC"),
        (predictor(path="p.pickle"), "pickled"),
        (predictor() | {"compute": {"mem": "lots"}}, "compute.mem must be a quantity"),
        (
            predictor(threads_per_process="2"),
            "predictor.threads_per_process must be a whole number",
        ),
        (predictor(models={"dir": "d", "cache_size": 2}), "both cache_size and disk_cache_size"),
        (predictor(type="onnx"), "models is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_key(tmp_path, entry, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, entry)


def test_api_picks_one_of_several(tmp_path):
    apis = predictor("first"), predictor("second"), {"name": "split", "kind": "TrafficSplitter"}
    assert read(tmp_path, *apis, name="second").name == "second"
    with pytest.raises(ConfigError, match="Set `api`.*first, second"):
        read(tmp_path, *apis)
    with pytest.raises(ConfigError, match="Did you mean 'second'"):
        read(tmp_path, *apis, name="secnod")
