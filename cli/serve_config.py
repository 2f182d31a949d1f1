"""A Serve config for the models that passed their check."""

from collections.abc import Sequence
from typing import Any

from .findings import Finding

HTTP_OPTIONS: dict[str, Any] = {"host": "127.0.0.1", "port": 8000}
FAST_PATH = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure\n no option splice-request",
}


def build(findings: Sequence[Finding]) -> dict[str, Any]:
    ingress = {"name": "ingress", "route_prefix": "/", "import_path": "rehost.deployments:ingress"}
    return {
        "http_options": dict(HTTP_OPTIONS),
        "controller_options": {"runtime_env": {"env_vars": dict(FAST_PATH)}},
        "applications": [ingress, *map(_application, findings)],
    }


def _application(finding: Finding) -> dict[str, Any]:
    args = finding.args.model_dump(exclude_unset=True)
    if finding.plan and finding.facts["gpus"] > finding.plan.args.gpus_per_replica:
        args["gpus"] = finding.facts["gpus"]
    return {
        "name": finding.name,
        "route_prefix": finding.route_prefix,
        "import_path": "rehost.deployments:model",
        "args": args,
    }
