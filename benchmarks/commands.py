"""Writes each server's config, and gives the command that starts it."""

from __future__ import annotations

import itertools
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from . import environments
from .workloads import HERE, VARIANTS, Workload

if TYPE_CHECKING:
    from .servers import Server

_PORTS = itertools.count(3000)


def of(server: Server) -> list[str]:
    return _COMMANDS[server.name](server)


def prefix_of(server: str) -> Path:
    folder = environments.folder_of(server)
    return (
        Path(sys.prefix) if server == "rehost" and not (folder / "installed").exists() else folder
    )


def checked_args(workload: Workload, *options: str) -> dict[str, Any]:
    """What `rehost check --write` gives this workload."""
    script = ["--script", str(workload.script_folder)] if workload.script_folder else []
    image = ["--image", workload.image] if workload.image else []
    with tempfile.TemporaryDirectory() as folder:
        command = [prefix_of("rehost") / "bin/rehost", "check", workload.folder, *script, *image]
        command += options
        subprocess.run([*command, "--write", f"{folder}/config"], check=True, capture_output=True)
        return yaml.safe_load(Path(folder, "config").read_text())["applications"][1]["args"]


def free_port() -> int:
    """Below the range that the system hands out, which Multi Model Server refuses."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", next(_PORTS)))
            return probe.getsockname()[1]


def serve_run(folder: Path, port: int, applications: list[dict[str, Any]]) -> list[str]:
    """The shipped config with other applications, on ports that let two clusters run at once."""
    config = yaml.safe_load((HERE.parent / "serve_config.yaml").read_text())
    config |= {"applications": applications, "http_options": {"host": "127.0.0.1", "port": port}}
    first = 20000 + port % 90 * 100
    own = {
        "HAPROXY_STATS_PORT": free_port(),
        "HAPROXY_METRICS_PORT": free_port(),
        "FALLBACK_PROXY_HTTP_PORT": free_port(),
        "DIRECT_INGRESS_MIN_HTTP_PORT": first,
        "DIRECT_INGRESS_MAX_HTTP_PORT": first + 99,
    }
    variables = config["controller_options"]["runtime_env"]["env_vars"]
    variables |= {f"RAY_SERVE_{name}": str(value) for name, value in own.items()}
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    return ["serve", "run", "--address", "local", "serve.yaml"]


def application(
    name: str, source: Path | str, route: str | None = None, **args: Any
) -> dict[str, Any]:
    args = {"source": str(source), **args}
    return {
        "name": name,
        "route_prefix": route,
        "import_path": "rehost.deployments:model",
        "args": args,
    }


def _rehost(server: Server) -> list[str]:
    args = checked_args(server.workload)
    ingress = {"name": "ingress", "route_prefix": "/", "import_path": "rehost.deployments:ingress"}
    # Some benchmarks deploy these again.
    sources = sorted({each["args"]["source"] for each in server.others if "args" in each})
    applications = [
        ingress | {"args": {"allow_sources": [*sources, *server.allowed_sources]}},
        *(application(name, **args | VARIANTS[name]) for name in server.variants or ["default"]),
        *server.others,
    ]
    serve_run(server.folder, server.port, applications)
    return ["rehost", "serve", "serve.yaml"]


def _gunicorn(server: Server) -> list[str]:
    options = f"-k gevent -w {server.setting.workers} -b 127.0.0.1:{server.port} --keep-alive 60"
    return ["gunicorn", *options.split(), "on_flask:app"]


def _mlserver(server: Server) -> list[str]:
    setting, (saved,) = server.setting, server.workload.folder.iterdir()
    is_xgboost = server.workload.name == "xgboost"
    own = {
        "debug": False,
        "host": "127.0.0.1",
        "http_port": server.port,
        "grpc_port": free_port(),
        "metrics_endpoint": None,
        # With none, the model runs in the server's own process.
        "parallel_workers": setting.workers if setting.workers > 1 else 0,
    }
    model = {
        "name": "model",
        "implementation": "mlserver_xgboost.XGBoostModel"
        if is_xgboost
        else "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": str(saved)},
        **({"max_batch_size": setting.batch, "max_batch_time": 0.005} if setting.batch > 1 else {}),
    }
    (server.folder / "settings.json").write_text(json.dumps(own))
    (server.folder / "model-settings.json").write_text(json.dumps(model))
    return ["mlserver", "start", "."]


def _infinity(server: Server) -> list[str]:
    options = (
        f"--host 127.0.0.1 --port {server.port} --batch-size {server.setting.batch} --engine torch "
        "--device cpu --dtype float32 --no-bettertransformer --no-model-warmup --log-level warning"
    )
    return ["infinity_emb", "v2", "--model-id", str(server.workload.folder), *options.split()]


def _ray(server: Server) -> list[str]:
    return serve_run(server.folder, server.port, [{"name": "default", "import_path": "on_ray:app"}])


def _java_config(server: Server, **more: object) -> Path:
    """The settings that TorchServe and Multi Model Server have in common."""
    (server.folder / "store/model").mkdir(parents=True)
    settings = {
        "inference_address": f"http://127.0.0.1:{server.port}",
        "management_address": f"http://127.0.0.1:{free_port()}",
        "model_store": server.folder / "store",
        "default_workers_per_model": server.setting.workers,
        "decode_input_request": "false",
        "job_queue_size": 1000,
        "async_logging": "true",
        **more,
    }
    # Their access and metrics logs are off, as rehost's access log is.
    (server.folder / "log4j2.xml").write_text(
        '<Configuration><Appenders><Console name="out"/></Appenders><Loggers><Root level="warn">'
        '<AppenderRef ref="out"/></Root></Loggers></Configuration>'
    )
    path = server.folder / "config.properties"
    path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return path


def _torchserve(server: Server) -> list[str]:
    config = _java_config(
        server,
        metrics_address=f"http://127.0.0.1:{free_port()}",
        grpc_inference_port=free_port(),
        grpc_management_port=free_port(),
        disable_system_metrics="true",
    )
    model = server.folder / "store/model"
    (model / "MAR-INF").mkdir()
    described = {
        "modelName": "model",
        "modelVersion": "1",
        "handler": "on_torchserve.py",
        "configFile": "batch.yaml",
    }
    (model / "MAR-INF/MANIFEST.json").write_text(
        json.dumps({"runtime": "python", "model": described})
    )
    (model / "batch.yaml").write_text(f"batchSize: {server.setting.batch}\nmaxBatchDelay: 2\n")
    for name in ("on_torchserve.py", "predictor.py"):
        shutil.copy(HERE / "peers" / name, model)
    options = "--start --foreground --ncs --disable-token-auth --log-config log4j2.xml"
    return ["torchserve", *options.split(), "--models", "model=model", "--ts-config", str(config)]


def _toolkit(server: Server) -> list[str]:
    service = "sagemaker_huggingface_inference_toolkit.handler_service:handle"
    config = _java_config(server, default_service_handler=service)
    model = server.folder / "store/model"
    for path in server.workload.folder.iterdir() if server.workload.hub_model else ():
        (model / path.name).symlink_to(path)
    if server.workload.script:
        shutil.copytree(server.workload.script.parent, model / "code")
    options = (
        "--start --foreground --log-config log4j2.xml --model-store store --models model=model"
    )
    return ["multi-model-server", *options.split(), "--mms-config", str(config)]


_COMMANDS: dict[str, Callable[[Server], list[str]]] = {
    "rehost": _rehost,
    "Ray Serve": _ray,
    "gunicorn": _gunicorn,
    "MLServer": _mlserver,
    "Infinity": _infinity,
    "LitServe": lambda server: ["python", str(HERE / "peers/on_litserve.py")],
    "TorchServe": _torchserve,
    "Hugging Face toolkit": _toolkit,
    "Hugging Face image": _toolkit,
}
