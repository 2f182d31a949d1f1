"""Installs, starts and stops each server."""

import base64
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil
import yaml

from . import load
from .workloads import HERE, STATE, Workload

CORES = len(os.sched_getaffinity(0))
_PORTS = itertools.count(3000)
_VARIANTS: dict[str, dict[str, Any]] = {
    "merge": {"batch": {"merge": True}},
    "replicas": {"replicas": CORES, "cpus": 1},
}
_STOCK = ["transformers==5.27.1", "pillow"]
_REHOST = ["-c", f"{HERE.parent}/constraints.txt", "-e", f"{HERE.parent}[images]"]
PACKAGES = {
    "LitServe": ["litserve==0.2.19", *_STOCK],
    "TorchServe": ["torchserve==0.12.0", "pyyaml", *_STOCK],
    "Hugging Face toolkit": [
        "sagemaker-huggingface-inference-toolkit==2.6.0",
        "multi-model-server==1.1.11",
        "transformers==4.51.3",
        "setuptools<80",
    ],
    "Ray Serve": ["ray[serve]==2.61.0", *_STOCK],
}


@dataclass(frozen=True)
class Setting:
    workers: int = 1
    threads: int = CORES
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.workers} x {self.threads} threads, batch {self.batch}"


def settings_of(peer: str) -> list[Setting]:
    unbatched = [Setting(CORES, 1), Setting(1, CORES)]
    return unbatched if peer == "Hugging Face toolkit" else [*unbatched, Setting(CORES, 1, 8)]


def environment_of(peer: str) -> Path:
    return STATE / peer.lower().replace(" ", "-")


def install(peer: str) -> None:
    """Also for rehost, since transformers imports whatever else it finds beside itself."""
    folder = environment_of(peer)
    if (folder / "installed").exists():
        return
    print(f"Installing {peer}", flush=True)
    python = [sys.executable, "-m"]
    subprocess.run(
        [*python, "uv", "venv", "-q", "--clear", "-p", sys.executable, folder], check=True
    )
    # By pip, which unlike uv honours a local CPU build of torch.
    pip = [*python, "pip", "--python", folder / "bin/python", "install", "-q", "--no-deps"]
    subprocess.run([*pip, "--no-compile", "torch==2.13.0"], check=True)
    uv = [*python, "uv", "pip", "install", "-q", "--compile-bytecode", "-p", folder]
    subprocess.run([*uv, "torch==2.13.0", *PACKAGES.get(peer, _REHOST)], check=True)
    (folder / "installed").touch()


class Server:
    """A running server with one workload. `name` is a peer's, or "rehost"."""

    def __init__(
        self,
        name: str,
        workload: Workload,
        setting: Setting,
        variants: tuple[str, ...] = (),
        others: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.name, self.workload, self.setting, self.variants = name, workload, setting, variants
        self.others = others  # further applications, for rehost
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="bench"))
        self.startup_s = 0.0

    def __enter__(self) -> Self:
        prefix = environment_of(self.name)
        if self.name == "rehost" and not (prefix / "installed").exists():
            prefix = Path(sys.prefix)
        env = os.environ | {
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{HERE / 'peers'}:{self.folder / 'store/model/code'}",
            "TMPDIR": str(self.folder),
            "BENCH_WORKLOAD": self.workload.name,
            "BENCH_MODEL": str(self.workload.folder),
            "BENCH_SCRIPT": str(self.workload.script),
            "BENCH_PORT": str(self.port),
            **{f"BENCH_{key.upper()}": str(value) for key, value in vars(self.setting).items()},
        }
        if self.name != "rehost":
            env |= {
                "OMP_NUM_THREADS": str(self.setting.threads),
                "HF_TASK": self.workload.task or "",
            }
        command = _COMMANDS[self.name](self)
        started = time.monotonic()
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
        try:
            for variant in self.variants or ("default",):
                self.wait_for(self.calls(1, variant)[0])
            for other in self.others:
                self.wait_for(load.Call(f"/models/{other['name']}/invoke", b'{"inputs": "a"}'))
        except BaseException:
            self.__exit__()
            raise
        self.startup_s = time.monotonic() - started
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()
        processes = self.processes()
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(8)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def suspend(self) -> None:
        """Even idle, Ray and a batching LitServe take enough of a core to slow another server."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)

    def calls(self, count: int, variant: str = "default") -> list[load.Call]:
        paths = {"LitServe": "/predict", "Ray Serve": "/"}
        paths["rehost"] = "/direct" if variant == "direct" else f"/models/{variant}/invoke"
        path, kind, bodies = (
            paths.get(self.name, "/predictions/model"),
            self.workload.content_type,
            self.workload.bodies,
        )
        if self.name == "LitServe" and kind == "image/jpeg":
            kind = "application/json"
            bodies = [
                json.dumps({"image": base64.b64encode(body).decode()}).encode() for body in bodies
            ]
        return [load.Call(path, bodies[index % len(bodies)], kind) for index in range(count)]

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def memory_mb(self, title: str = "") -> float:
        """Proportional set size, which counts a shared page once, of the processes so titled."""
        total = 0
        for process in self.processes():
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    total += process.memory_full_info().pss
        return total / 1e6

    def wait_for(self, call: load.Call) -> None:
        deadline = time.monotonic() + 240
        while load.run(self.port, [call], 1)[0][0].status != 200:
            if time.monotonic() > deadline or self._process.poll() is not None:
                raise RuntimeError(
                    f"{self.name} did not start:\n{(self.folder / 'log').read_text()[-3000:]}"
                )
            time.sleep(0.25)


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


def application(name: str, source: Path, route: str | None = None, **args: Any) -> dict[str, Any]:
    args = {"source": str(source), **args}
    return {
        "name": name,
        "route_prefix": route,
        "import_path": "rehost.deployments:model",
        "args": args,
    }


def _rehost(server: Server) -> list[str]:
    workload = server.workload
    args = {"script": str(workload.script)} if workload.hub_model and workload.script else {}
    applications = [
        {"name": "ingress", "route_prefix": "/", "import_path": "rehost.deployments:ingress"},
        application("default", workload.folder, "/direct", **args),
        *server.others,
    ]
    for name in _VARIANTS.keys() & server.variants:
        applications.append(application(name, workload.folder, **_VARIANTS[name], **args))
    return serve_run(server.folder, server.port, applications)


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
    "LitServe": lambda server: ["python", str(HERE / "peers/on_litserve.py")],
    "TorchServe": _torchserve,
    "Hugging Face toolkit": _toolkit,
}
