"""The shipped alerts that need hours or an outage, on series that Prometheus's own tool plays."""

import re
import subprocess

import yaml
from rehost.deployments.telemetry import metrics
from support import REPOSITORY

RULES = REPOSITORY / "deploy/alerts.yaml"


def buckets(model, quick, slow):
    """Of requests within 0.1 s, and of all, which took up to 5 s."""
    return [
        {
            "series": f'rehost_request_seconds_bucket{{model="{model}", le="{bound}"}}',
            "values": each,
        }
        for bound, each in [("0.1", quick), ("5.0", slow), ("+Inf", slow)]
    ]


def test_a_slowdown_an_outage_and_a_failed_release_fire(tmp_path):
    series = [
        *buckets("slowed", "0+60x120 7200+0x30", "0+60x151"),
        *buckets("always-slow", "0+0x151", "0+60x151"),
        {"series": 'rehost_release_failed{model="broken"}', "values": "1+0x151"},
        {"series": 'rehost_release_failed{model="fine"}', "values": "0+0x151"},
        {"series": 'up{job="rehost"}', "values": "1+0x120 0+0x30"},
    ]
    firing = {
        "110m": ['alertname="RehostReleaseFailed", model="broken"'],
        "150m": [
            'alertname="RehostReleaseFailed", model="broken"',
            'alertname="RehostModelSlow", model="slowed"',
            'alertname="RehostUnreachable"',
        ],
    }
    expected = [
        {
            "expr": 'count by (alertname, model) (ALERTS{alertstate="firing"})',
            "eval_time": at,
            "exp_samples": [{"labels": f"{{{each}}}", "value": 1} for each in alerts],
        }
        for at, alerts in firing.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": expected}
    (path := tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]})
    )
    result = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_dashboards_metrics_that_need_a_gpu_or_a_batch_exist():
    dashboard = (REPOSITORY / "deploy/grafana.json").read_text()
    named = set(re.findall(r"rehost_(gpu_\w+|batch_size)", dashboard))
    assert (len(named), named - metrics._OWN.keys()) == (3, set())
