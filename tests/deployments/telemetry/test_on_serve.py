"""A real server's figures, as the command line, Prometheus and a trace collector get them."""

import http.client
import http.server
import json
import re
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from support import REPOSITORY, eventually, free_port
from support.cluster import Client, model

pytestmark = pytest.mark.ray

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def server(cluster):
    endpoints = {
        "shop": {"targets": {"basket": "told"}, "route_prefix": "/shop/v1"},
        "orphan": {"model": "missing"},
    }
    models = [
        model("told", route="/told", log_requests=True, max_body_mb=0.01),
        model("unloadable", env={"FAIL_LOAD": "no_weights"}),
    ]
    with cluster.with_endpoints(endpoints), cluster.serving(*models):
        yield cluster


def call_shop(server, order, request_id):
    headers = {
        "X-Amzn-SageMaker-Inference-Component": "basket",
        "X-Amzn-SageMaker-Inference-Id": f"of-{request_id}",
        "X-Request-Id": request_id,
    }
    return server.post("/endpoints/shop/invocations", order, headers)


def lines(server, name, *options):
    shown = server.rehost("logs", name, *options)
    assert shown.returncode == 0, shown.stderr
    return [json.loads(each) for each in re.findall(r'(?m)\] (\{"event".*)$', shown.stdout)]


def test_each_failure_has_one_line_wherever_it_was_decided(server):
    call_shop(server, {}, "fine")
    call_shop(server, {"raise": "card-4111"}, "raised")
    call_shop(server, {"pad": "x" * 20_000}, "large")
    server.post("/endpoints/shop/invocations", {}, {"X-Request-Id": "no-component"})
    headers = {"X-Request-Id": "stream", "X-Amzn-SageMaker-Inference-Component": "basket"}
    broken = server.open("POST", "/shop/v1", {"stream": "broken"}, headers)
    with pytest.raises(http.client.IncompleteRead):
        broken.getresponse().read()
    found = lines(server, "shop", "--errors")
    assert sorted((each["requestId"], each["status"]) for each in found) == [
        ("large", 413),
        ("no-component", 400),
        ("raised", 500),
        ("stream", 500),
    ]
    for name in ("basket", "/shop/v1"):
        (line,) = lines(server, name, "--id", "of-fine")
        assert (line["event"], line["called"], line["revision"]) == ("answered", "shop", 1)
        assert list(line["stageMs"]) == ["ingress", "queue", "decode", "model", "encode"]
    assert "card-4111" not in server.process.log

    families = text_string_to_metric_families(server.get("/metrics").text)
    (samples,) = [each.samples for each in families if each.name == "rehost_requests"]
    exported = {e.labels["status"]: e.value for e in samples if e.labels["model"] == "told"}
    assert exported == {"200": 1, "413": 1, "500": 2}
    assert server.get("/control/names/told/figures").json["summary"]["statuses"] == exported
    assert server.model("told")["lastMinute"]["statuses"] == exported
    of_endpoint = server.get("/control/names/shop/figures").json["summary"]["statuses"]
    assert of_endpoint == exported | {"400": 1}


def test_status_says_since_when_and_who_calls_what_was_never_moved(server):
    for _ in range(3):
        server.post("/endpoints/never-moved/invocations", {})
    server.post("/old/route", {})
    server.post("/endpoints/orphan/invocations", {})
    server.invoke("unloadable", {})
    shown = server.rehost("status").stdout
    assert re.search(r"never-moved +3 .* 127.0.0.1", shown), shown
    assert ("/old/route" in shown, "orphan: Errors began at" in shown) == (True, True)
    assert "does not exist" in lines(server, "orphan")[0]["error"]
    assert "no weights" in lines(server, "unloadable", "--errors")[0]["error"]


def test_a_request_is_one_trace_that_continues_the_callers(server):
    spans = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", server.otlp_port), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        parent = {"traceparent": f"00-{TRACE}-{SPAN}-01"}
        seen = server.invoke("told", {"sleep": 0.05, "ask": "headers"}, parent).json
        names = {"POST /models/{name}/invoke", "ingress", "queue", "model"}
        eventually(lambda: names <= {each.name for each in spans}, 60, lambda: spans)
        receiver.shutdown()
    assert {each.trace_id.hex() for each in spans} == {TRACE}
    (root,) = [each for each in spans if each.parent_span_id.hex() == SPAN]
    assert {each.parent_span_id for each in spans if each is not root} == {root.span_id}
    (work,) = [each for each in spans if each.name == "model"]
    assert work.end_time_unix_nano - work.start_time_unix_nano >= 0.05e9
    assert f"{TRACE}-{root.span_id.hex()}" in str(seen)


def test_the_shipped_queries_work_in_a_real_prometheus(server, tmp_path):
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(REPOSITORY / "deploy/alerts.yaml")],
        "scrape_configs": [
            {"job_name": "rehost", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        ],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    dashboard = json.loads((REPOSITORY / "deploy/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    prometheus = Client(free_port())

    def ask(query):
        query = re.sub(r"\$__(rate_interval|range)", "1m", query).replace("$model", ".+")
        answer = prometheus.get(f"/api/v1/query?{urlencode({'query': query})}")
        assert answer.status == 200, (query, answer.text)
        return answer.json["data"]["result"]

    def alerts():
        found = [each["metric"] for each in ask("ALERTS")]
        return {(e["alertname"], e.get("model") or e.get("endpoint")) for e in found}

    def is_up():
        with suppress(OSError):
            return prometheus.get("/-/ready").status == 200

    wanted = {
        ("RehostModelFailed", "unloadable"),
        ("RehostModelErrors", "told"),
        ("RehostEndpointErrors", "orphan"),
        ("RehostWorkersRestarting", "told"),
        ("RehostReplicasMissing", "unloadable"),
        ("RehostUnknownNames", None),
    }

    def provoke():
        for order in ({}, {"raise": "no"}):
            call_shop(server, order, "any")
        if ("RehostWorkersRestarting", "told") not in alerts():
            call_shop(server, {"crash": True}, "any")
        for name in ("orphan", "never-moved"):
            server.post(f"/endpoints/{name}/invocations", {})
        return wanted <= alerts()

    command = [
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{prometheus.port}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            eventually(provoke, 120, alerts)
            assert not {("RehostUnreachable", None), ("RehostModelFailed", "puppet")} & alerts()
            lacking = {re.search(r"rehost_\w+", each)[0] for each in queries if not ask(each)}
            # No model here has a GPU, and whether one is batched depends on the other tests.
            assert lacking <= {
                "rehost_gpu_memory_bytes",
                "rehost_gpu_utilization_ratio",
                "rehost_batch_size_sum",
            }
            ask(dashboard["annotations"]["list"][0]["expr"])
            (group,) = prometheus.get("/api/v1/rules").json["data"]["groups"]
            assert {rule["health"] for rule in group["rules"]} == {"ok"}
        finally:
            process.terminate()
