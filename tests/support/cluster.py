"""A real Serve instance, reached over real HTTP."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import yaml

from . import JSON, REPOSITORY, SENTIMENT, eventually, free_port, is_alive
from .local import Answer

PUPPET = str(REPOSITORY / "tests/support/puppet")
SECRET = "vault-value-7f3a"
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.urandom(16).hex(),
    "RAY_DEDUP_LOGS": "0",
    "VAULT": SECRET,
}
_FOR_SERVERS = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": str(REPOSITORY / "tests/support/without_pandas"),
    # At Ray's default of 15, the tests that run beside these would take the cores from its workers.
    "RAY_worker_niceness": "0",
}


class Bare(str):
    """A number that goes into the YAML as it is spelt."""


yaml.SafeDumper.add_representer(
    Bare,
    lambda dumper, text: dumper.represent_scalar(
        dumper.resolve(yaml.ScalarNode, text, (True, False)), text
    ),
)


class Client:
    def __init__(self, port, headers=None):
        self.port, self.headers = port, headers or {}

    def open(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=180)
        if isinstance(body, dict | list):
            body = json.dumps(body)
        connection.request(
            method, path, body, {"Content-Type": JSON, **self.headers, **(headers or {})}
        )
        return connection

    def send(self, method, path, body=None, headers=None):
        connection = self.open(method, path, body, headers)
        try:
            reply = connection.getresponse()
            named = {name.lower(): value for name, value in reply.getheaders()}
            return Answer(reply.status, reply.read(), named.get("content-type"), named, [])
        finally:
            connection.close()

    def get(self, path):
        return self.send("GET", path)

    def post(self, path, body=None, headers=None):
        return self.send("POST", path, body, headers)

    def invoke(self, name, body, headers=None):
        return self.post(f"/models/{name}/invoke", body, headers)

    def model(self, name):
        with suppress(OSError, http.client.HTTPException):
            if (answer := self.get(f"/models/{name}")).status == 200:
                return answer.json
        return {}

    def until(self, name, *statuses, **facts):
        """Waits for the model to have one of these statuses, and returns its description."""

        def reached():
            found = self.model(name)
            assert "failed" in statuses or found.get("status") != "failed", found
            return found.get("status") in statuses and facts.items() <= found.items() and found

        return eventually(reached, 240, lambda: self.model(name))


class Process:
    """A command that starts Ray. It is stopped as Ctrl-C would stop it."""

    def __init__(self, command, folder, log, env=None):
        self.log_path = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | ENVIRONMENT | _FOR_SERVERS | (env or {}),
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )

    @property
    def log(self):
        return re.sub(r"\x1b\[[\d;]*m", "", self.log_path.read_text())

    def all_titled(self, text):
        """This command's processes that have the text in their title."""
        found = []
        for process in psutil.Process(self.popen.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * (text in " ".join(process.cmdline()))
        return found

    def stop(self, number=signal.SIGINT):
        """Returns the processes that outlived the stop, having killed them."""
        if self.popen.poll() is not None:
            return []
        family = psutil.Process(self.popen.pid).children(recursive=True)
        # A terminal signals the whole group, and a container's runtime the first process.
        (os.killpg if number == signal.SIGINT else os.kill)(self.popen.pid, number)
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(60)
        with suppress(AssertionError):
            eventually(lambda: not any(map(is_alive, family)), 10)
        survivors = [process for process in family if is_alive(process)]
        for process in [*survivors, self.popen]:
            with suppress(psutil.Error):
                process.kill()
        return survivors

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def ingress(**args):
    return {
        "name": "ingress",
        "route_prefix": "/",
        "import_path": "rehost.deployments:ingress",
        "args": args,
    }


def model(name, source=PUPPET, route=None, **args):
    args = {"source": str(source), **args}
    return {
        "name": name,
        "route_prefix": route,
        "import_path": "rehost.deployments:model",
        "args": args,
    }


def config(port, applications):
    shipped = yaml.safe_load((REPOSITORY / "serve_config.yaml").read_text())
    return shipped | {
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": applications,
    }


class Cluster(Client):
    def __init__(self, folder):
        super().__init__(free_port())
        self.folder = folder
        self.applications = {"ingress": self.ingress({})}
        self.applications["puppet"] = model(
            "puppet",
            route="/own",
            max_body_mb=8,
            env={"TOKEN": {"from_env": "VAULT"}, "PLAIN": "plain-value-9"},
        )
        self.otlp_port = free_port()
        tracing = {  # Only a request whose caller asks for it is traced.
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.otlp_port}",
            "OTEL_TRACES_SAMPLER": "parentbased_always_off",
            "OTEL_BSP_SCHEDULE_DELAY": "1000",
        }
        command = ["rehost", "serve", self._written()]
        self.process = Process(command, folder, folder / "log", tracing)

    def ingress(self, endpoints):
        allowed = [str(self.folder / "allowed"), "s3://models/team", SENTIMENT]
        return ingress(
            allow_sources=allowed, default_args={"env": {"USUAL": "given"}}, endpoints=endpoints
        )

    def set_endpoints(self, endpoints):
        """Returns once only the ingress that has them is left."""
        old = self.process.all_titled("ServeReplica:ingress")
        self.deploy(self.ingress(endpoints))
        eventually(lambda: not any(map(is_alive, old)), explain=lambda: self.process.log[-3000:])

    @contextmanager
    def with_endpoints(self, endpoints):
        self.set_endpoints(endpoints)
        try:
            yield
        finally:
            self.set_endpoints({})

    def metrics(self):
        nodes = self._of_dashboard.get("/nodes?view=summary").json
        port = nodes["data"]["summary"][0]["raylet"]["metricsExportPort"]
        return Client(port, self._of_dashboard.headers).get("/metrics").text

    @property
    def dashboard(self):
        return re.search(r"dashboard at (http://[\d.:]+)", self.process.log)[1]

    def command(self, name, *arguments):
        """A `rehost` command that speaks to this cluster's ingress."""
        url = f"http://127.0.0.1:{self.port}"
        return {
            "args": ["timeout", "180", "rehost", name, "--url", url, *map(str, arguments)],
            "env": os.environ | {"PATH": ENVIRONMENT["PATH"]},
        }

    def rehost(self, *arguments):
        return subprocess.run(**self.command(*arguments), capture_output=True, text=True)

    def deploy(self, *applications):
        self.applications |= {application["name"]: application for application in applications}
        # This is the call that `serve deploy` makes, which takes seconds to start.
        body = yaml.safe_load(Path(self._written()).read_text())
        answer = self._of_dashboard.send("PUT", "/api/serve/applications/", body)
        assert answer.status == 200, answer.text

    @contextmanager
    def serving(self, *applications):
        """Adds models, and waits until each is ready or has failed. The next deploy removes them."""
        self.deploy(*applications)
        try:
            for application in applications:
                self.until(application["name"], "ready", "failed", "idle")
            yield self
        finally:
            for application in applications:
                del self.applications[application["name"]]

    @property
    def _of_dashboard(self):
        token = {"Authorization": f"Bearer {ENVIRONMENT['RAY_AUTH_TOKEN']}"}
        return Client(urlsplit(self.dashboard).port, token)

    def _written(self):
        path = self.folder / "serve.yaml"
        path.write_text(yaml.safe_dump(config(self.port, list(self.applications.values()))))
        return str(path)


@contextmanager
def shared(folder):
    cluster = Cluster(folder)
    with cluster.process:
        cluster.until("puppet", "ready")
        eventually(lambda: cluster.get("/own/ping").status == 200)
        yield cluster
