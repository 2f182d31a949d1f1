"""OpenTelemetry's variables, in a process of their own. test_on_serve.py has a whole trace."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

RECORD = """
from rehost.deployments.telemetry import tracing
from rehost.deployments.telemetry.outcomes import RequestOutcome
from rehost.handlers import Request

if tracing.is_on():
    tracing.add_stages("m", 1, RequestOutcome(Request(id="a"), 500, 0.3, {"queue": 0.1, "model": 0.2}))
    tracing.flush()
print(tracing.is_on())
"""


def record(**variables):
    command, env = [sys.executable, "-c", RECORD], os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True)


def test_work_with_no_callers_span_is_one_trace_also_over_grpc():
    received = []

    class Receiver(service.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    record(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}",
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
        OTEL_SERVICE_NAME="scoring",
    )
    server.stop(None)
    (resource,) = received
    spans = resource.scope_spans[0].spans
    assert {each.name: bool(each.status.code) for each in spans} == {
        "m": True,
        "queue": False,
        "model": True,
    }
    assert (len({each.trace_id for each in spans}), "scoring" in str(resource.resource)) == (
        1,
        True,
    )


def test_traces_are_off_unless_asked_for_and_an_unknown_exporter_is_named():
    assert record().stdout == "False\n"
    refused = record(OTEL_TRACES_EXPORTER="zipkin")
    assert (refused.stdout.strip(), "no exporter zipkin" in refused.stderr) == ("False", True)
