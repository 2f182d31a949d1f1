"""Every key of TorchServe's config.properties and snapshots, as `rehost import` takes it."""

import json
import zipfile

import pytest
from rehost.cli.importing import torchserve as importer
from rehost.cli.output import Unable
from support import torchserve

HANDLER = "def handle(data, context): pass"

# The keys of ConfigManager.java in TorchServe 0.12, each with a value that is not its default.
HONOURED = {
    "inference_address": "http://0.0.0.0:8085",
    "load_models": "renamed=a.mar",
    "default_workers_per_model": "3",
    "default_response_timeout": "7",
    "job_queue_size": "9",
    "number_of_gpu": "2",
    "decode_input_request": "false",
    "max_request_size": "99999999",
    "service_envelope": "kservev2",
    "enable_model_api": "true",
    "models": '{"net": {"1.0": {"minWorkers": 2}}}',
    "model_snapshot": '{"models": {"renamed": {"1.0": {"marName": "a.mar"}}}}',
}
NO_BEARING = {
    "listeners, TLS and access, which rehost sets up in its own way": """management_address
        metrics_address cors_allowed_origin cors_allowed_methods cors_allowed_headers keystore
        keystore_pass keystore_type certificate_file private_key_file allowed_urls
        use_env_allowed_urls token_expiration_min disable_token_authorization blacklist_env_vars""",
    "gRPC and workflows, whose callers get no answer": """grpc_inference_address workflow_store
        grpc_management_address grpc_inference_port grpc_management_port enable_grpc_ssl
        grpc_inference_max_connection_age_ms grpc_management_max_connection_age_ms
        grpc_inference_max_connection_age_grace_ms grpc_management_max_connection_age_grace_ms
        ts_open_inference_protocol""",
    "metrics and logs": """metrics_config metrics_mode model_metrics_auto_detect async_logging
        disable_system_metrics enable_metrics_api metric_time_interval system_metrics_cmd debug
        cpp_log_config""",
    "the server's own processes": """number_of_netty_threads netty_client_threads use_native_io
        io_ratio prefer_direct_buffer cpu_launcher_enable cpu_launcher_args initial_worker_port
        initial_distribution_port model_server_home version python vmargs tsConfigFile""",
    "limits, past which a request or a load fails": """default_startup_timeout max_response_size
        unregister_model_timeout limit_max_image_pixels""",
    "an archive's requirements are always installed": "install_py_dep_per_model",
}
REFUSED = """ipex_enable ipex_gpu_enable default_service_handler enable_envvars_config plugins_path
    ts_header_key_sequence_id ts_header_key_sequence_start ts_header_key_sequence_end novelty"""


@pytest.fixture
def read(tmp_path):
    torchserve.mar(tmp_path / "a.mar", "net", "1.0", HANDLER)

    def read(**settings):
        lines = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]
        (tmp_path / "config.properties").write_text("\n".join(lines))
        return importer.read([str(tmp_path)])

    return read


def snapshot(**own):
    return {"name": "s", "modelCount": 1, "models": {"net": {"9": {"marName": "a.mar", **own}}}}


@pytest.mark.parametrize("key", HONOURED)
def test_a_key_is_honoured(read, key):
    found = read(**{key: HONOURED[key]})
    assert (found != read(), found.notes, found.entries[0].result) == (True, [], "ready")


def test_a_key_with_no_bearing_is_named_and_changes_nothing(read):
    keys = " ".join(NO_BEARING.values()).split()
    found = read(**dict.fromkeys(keys, "1"))
    assert found.entries == read().entries
    assert found.notes[0].endswith(f"{', '.join(sorted(keys))}.")


@pytest.mark.parametrize("key", REFUSED.split())
def test_a_key_that_may_change_an_answer_is_refused(read, key):
    with pytest.raises(Unable, match=f"does not support {key},"):
        read(**{key: "true"})
    assert read(**{key: "false"}).entries == read().entries


def test_each_key_of_a_snapshots_model(read):
    """They are those of getModelState in Model.java."""
    usual = {"defaultVersion": True, "maxWorkers": 4, "startupTimeout": 9, "runtimeType": "python"}
    stated = {"minWorkers": 2, "batchSize": 4, "maxBatchDelay": 30, "responseTimeout": 7}
    (entry,) = read(model_snapshot=snapshot(**usual, **stated)).entries
    del entry.models["net"]["source"]
    assert (entry.result, entry.models["net"]) == (
        "ready",
        {"workers": 2, "timeout_s": 7, "batch": {"max_size": 4, "max_wait_ms": 30}},
    )
    for key, value in {"runtimeType": "LSP", "parallelLevel": 2, "novelty": 1}.items():
        (entry,) = read(model_snapshot=snapshot(**{key: value})).entries
        assert key in entry.unsupported[0]
    with pytest.raises(Unable, match="does not support novelty"):
        read(model_snapshot=snapshot() | {"novelty": 1})


def test_a_snapshot_alone_says_what_is_served(read, tmp_path):
    torchserve.mar(tmp_path / "unregistered.mar", "old", "1.0", HANDLER)
    twice = {name: {"1.0": {"marName": "a.mar"}} for name in ("one", "two")}
    found = read(load_models="unregistered.mar", model_snapshot={"models": twice})
    assert [each.name for each in found.entries] == ["one", "two"]


def test_a_snapshot_beats_the_archives_config_and_that_beats_the_rest(read, tmp_path):
    path = torchserve.mar(tmp_path / "a.mar", "net", "1.0", HANDLER, configFile="c.yaml")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("c.yaml", "batchSize: 8\nminWorkers: 5")
    own = {"batchSize": 1, "minWorkers": 2}
    assert "workers" not in read(models={"net": {"1.0": own}}).entries[0].models["net"]
    args = read(model_snapshot=snapshot(**own)).entries[0].models["net"]
    assert (args["workers"], args["batch"]["max_size"]) == (2, 1)


def test_the_default_version_is_never_guessed(read, tmp_path):
    torchserve.mar(tmp_path / "b.mar", "net", "2.0", HANDLER)
    assert "load_models" in read(load_models="ALL").entries[0].unsupported[0]
    (entry,) = read(load_models="b.mar,a.mar").entries
    assert (entry.result, list(entry.models)) == ("ready", ["net", "net.1.0"])


def test_what_cannot_be_read_is_named(read, tmp_path):
    with pytest.raises(Unable, match=r"\$\$DECODE\$\$ in decode_input_request"):
        read(decode_input_request="$$DECODE$$")
    (tmp_path / "config.properties").write_text("job_queue_size=1", "utf-16")
    with pytest.raises(Unable, match="UTF-8"):
        importer.read([str(tmp_path)])
