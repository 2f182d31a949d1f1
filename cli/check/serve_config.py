"""A Serve config for the models that passed their check."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from .. import output
from . import variables
from .finding import Finding
from .given_config import INGRESS_PATH, MODEL_PATH

HTTP_OPTIONS: dict[str, Any] = {"host": "127.0.0.1", "port": 8000}
FAST_PATH = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_HAPROXY_RETRY_ON": (
        "conn-failure\n no option splice-request\n option forwardfor header X-Rehost-Caller"
        "\n log-format %ci,%b/%s,%HM,%ST,%B,%Ta,%ts\n option dontlog-normal"
    ),
}


def build(
    findings: Sequence[Finding], ingress_args: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    ingress: dict[str, Any] = {"name": "ingress", "route_prefix": "/", "import_path": INGRESS_PATH}
    endpoints = {
        each.name: each.endpoint
        | ({"route_prefix": each.route_prefix} if each.route_prefix else {})
        for each in findings
        if each.endpoint
    }
    if args := ({"endpoints": endpoints} if endpoints else {}) | dict(ingress_args or {}):
        ingress["args"] = args
    return {
        # Leave out the host, since on a cluster each node needs its own. `rehost serve` fills it
        # in.
        "http_options": {"port": HTTP_OPTIONS["port"]},
        "controller_options": {"runtime_env": {"env_vars": dict(FAST_PATH)}},
        "applications": [ingress, *(_application(each) for each in findings if each.is_model)],
    }


def require_writable(path: Path | None, force: bool) -> None:
    for each in [path, variables.file_beside(path)] if path and not force else []:
        if each.exists():
            raise output.Unable(
                f"{each} exists. Choose another name, or add --force to replace it."
            )


def write(path: Path, config: Mapping[str, Any], force: bool) -> None:
    config, values = variables.set_aside(config, beside := variables.file_beside(path))
    try:
        if values:
            variables.write(beside, values)
            output.note(
                f"Wrote the variables' values to {beside}, which only you can read. Keep it out of "
                "version control. On a cluster, copy it to that path on each node."
            )
        with path.open("w" if force else "x", encoding="utf-8") as file:
            # Round-trip through JSON, or YAML would write values that two models share as aliases.
            yaml.safe_dump(json.loads(json.dumps(config)), file, sort_keys=False, width=1000)
    except OSError as error:
        raise output.Unable(f"{path} cannot be written: {error.strerror}.") from None
    output.note(f"Wrote {path}. Start it with: rehost serve {path}")


def _application(finding: Finding) -> dict[str, Any]:
    args = finding.args.model_dump(exclude_unset=True)
    if args.get("multi_model") == {}:
        args["multi_model"] = True
    if finding.model and not finding.problems:
        if finding.facts["gpus"] > finding.model.args.gpus_per_replica:
            args["gpus"] = finding.facts["gpus"]
        if finding.facts["workers"] != finding.model.args.workers:
            args["workers"] = finding.facts["workers"]
    return {
        "name": finding.name,
        "route_prefix": None if finding.endpoint else finding.route_prefix,
        "import_path": MODEL_PATH,
        "args": args,
    }
