import pytest
from rehost.configs import ConfigError, ModelArgs, cortex
from rehost.configs.errors import IsEndpoint
from support import write
from support.cortex import predictor, project


def read(tmp_path, *apis, name=None):
    return cortex.read(project(tmp_path, list(apis)) / "cortex.yaml", name, None)


def splitter(*apis):
    return {"name": "a", "kind": "TrafficSplitter", "apis": list(apis)}


def test_a_traffic_splitter_becomes_an_endpoint(tmp_path):
    shares = [{"name": "b", "weight": 70}, {"name": "c", "weight": 30}]
    with pytest.raises(IsEndpoint) as found:
        read(tmp_path, splitter(*shares, {"name": "d", "weight": 10, "shadow": True}), name="a")
    assert found.value.settings == {
        "route_prefix": "/a",
        "variants": {"b": {"model": "b", "weight": 70}, "c": {"model": "c", "weight": 30}},
        "shadow": {"model": "d", "percent": 10},
    }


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
    assert (args.cpus, args.memory_mb, args.gpus, args.max_queue, args.workers) == (
        1.5,
        1024,
        1,
        64,
        2,
    )
    assert (args.replicas.min, args.replicas.max, args.replicas.target, args.replicas.window_s) == (
        1,
        3,
        8,
        90,
    )
    assert (args.batch.max_size, args.batch.max_wait_ms, args.env, args.requirements) == (
        4,
        100,
        {"A": "1"},
        "auto",
    )
    assert api.endpoint == "/v1/classify"
    assert set(api.ignored) == {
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


@pytest.mark.parametrize(
    ("entry", "fits"),
    [
        (predictor(), "0.19 to 0.33"),
        (predictor(kind="api"), "0.12"),
        (predictor(kind="AsyncAPI"), "0.31 to 0.33"),
        (predictor(log_level="info"), "0.26 to 0.33"),
        (predictor(model_path="m"), "0.22 to 0.24"),
        (predictor(type="onnx", models=[{"name": "a", "model_path": "m"}]), "0.19 to 0.21"),
        (predictor(type="onnx", model_path="m", kind="BatchAPI"), "0.19 to 0.24"),
        (predictor(kind=None) | {"monitoring": {"model_type": "regression"}}, "0.17 to 0.18"),
        (predictor(kind=None, image="i") | {"tracker": {"model_type": "regression"}}, "0.16"),
    ],
)
def test_the_keys_tell_the_release(tmp_path, entry, fits):
    assert read(tmp_path, entry).release == fits


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        (predictor(kind=None), "0.13 to 0.18.*with quotes.*parsed as JSON"),
        (predictor(kind=None) | {"tracker": {"model_type": "regression"}}, "0.13 to 0.16"),
        (predictor(kind=None, image="i"), "0.16 to 0.18.*parsed as JSON"),
        (predictor(type="onnx", model_path="m"), "0.19 to 0.24.*new version"),
        (predictor() | {"tracker": {"model_type": "regression"}}, "mixes keys"),
    ],
)
def test_a_yaml_that_fits_releases_which_answer_differently_needs_one_named(tmp_path, entry, why):
    with pytest.raises(ConfigError, match=f"{why}.*Set `cortex.release`"):
        read(tmp_path, entry)
    assert cortex.read(tmp_path / "cortex.yaml", None, "0.16.1").release == "0.16"


def test_nucleus(tmp_path):
    path = (
        write(tmp_path, {"n.yaml": "type: python\npath: h.py\nprocesses: 2\nmax_concurrency: 5"})
        / "n.yaml"
    )
    api = cortex.read(path, None, None)
    assert (api.style, api.settings["workers"], api.settings["max_queue"]) == ("handler", 2, 5)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "a", "kind": "TaskAPI"}, "TaskAPI"),
        (splitter({"name": "b", "weight": 90}), "add up to 100"),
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


def test_values_have_the_types_that_cortexs_parser_gave_them(tmp_path):
    text = "- name: a\n  predictor: {type: python, path: p.py, env: {V: 1.10, N: 012345},\n"
    text += "    config: {low: 1e-3, quoted: '1e-3', day: 2020-01-02, time: 1:30, env: {n: 1}}}"
    (tmp_path / "c.yaml").write_text(text)
    api = cortex.read(tmp_path / "c.yaml", None, "0.18")
    assert api.config == {
        "low": 0.001,
        "quoted": "1e-3",
        "day": "2020-01-02",
        "time": "1:30",
        "env": {"n": 1},
    }
    assert api.settings["env"] == {"V": "1.10", "N": "012345"}
