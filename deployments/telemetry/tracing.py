"""OpenTelemetry traces.

They are off, and nothing is imported, unless OTEL_ variables enable them. The process that receives
the HTTP request starts its span, and names that in the request's `traceparent`. Whichever process
records the outcome adds the stages below that span.
"""

import os
import time
from functools import cache
from importlib import import_module
from typing import Any
from urllib.parse import unquote

from ...handlers import Request, secrets
from . import logs
from .outcomes import RequestOutcome

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_FLUSH_MS = 2000


def is_on() -> bool:
    return _provider() is not None


def start(request: Request, route: str, attributes: dict[str, str | None]) -> Any:
    """The request's span, or None. `route` is a template, since a path may hold a key."""
    if not is_on():
        return None
    from opentelemetry import propagate, trace

    try:
        known = {
            "http.request.method": request.method,
            "http.route": route,
            "rehost.request_id": request.id,
            "rehost.inference_id": request.headers.get("x-amzn-sagemaker-inference-id"),
            **attributes,
        }
        span = _tracer().start_span(
            f"{request.method} {route}",
            propagate.extract(request.headers),
            trace.SpanKind.SERVER,
            {name: secrets.hidden(value)[:200] for name, value in known.items() if value},
        )
        propagate.inject(request.headers, trace.set_span_in_context(span))
        return span
    except Exception as error:
        logs.telemetry_failed("A request cannot be traced", error)
        return None


def end(span: Any, status: int) -> None:
    span.set_attribute("http.response.status_code", status)
    _mark(span, status)
    span.end()


def add_stages(name: str, revision: int | None, outcome: RequestOutcome) -> None:
    """Add a span for each stage.

    A stage may be entered several times, so its span has the total duration and only a nominal
    start.
    """
    from opentelemetry import propagate, trace

    parent, at = propagate.extract(outcome.request.headers), time.time() - outcome.seconds
    attributes = {"rehost.model": name, "rehost.revision": revision or 0}
    # An asynchronous request has no parent span, so start one.
    if not trace.get_current_span(parent).get_span_context().is_valid:
        known = attributes | {"rehost.request_id": outcome.request.id}
        whole = _tracer().start_span(name, parent, attributes=known, start_time=_ns(at))
        parent = trace.set_span_in_context(whole)
        end(whole, outcome.status)
    for stage, seconds in outcome.stages.items():
        if seconds:
            span = _tracer().start_span(stage, parent, attributes=attributes, start_time=_ns(at))
            if stage == "model":
                _mark(span, outcome.status)
            span.end(_ns(at := at + seconds))


def flush() -> None:
    """Export the buffered spans, since Ray ends a replica without running `atexit`. This blocks."""
    if provider := _provider():
        provider.force_flush(_FLUSH_MS)


def _mark(span: Any, status: int) -> None:
    from opentelemetry.trace import StatusCode

    if status >= 500:
        span.set_status(StatusCode.ERROR)


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


@cache
def _tracer() -> Any:
    return _provider().get_tracer("rehost")


@cache
def _provider() -> Any:
    """Return a private tracer provider, or None. Ray may use the global one for its own spans."""
    chosen = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")
    if chosen == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    secrets.register(unquote(each.partition("=")[2]) for each in _otlp("HEADERS").split(","))
    try:
        return _with_exporter(chosen, _otlp("PROTOCOL") or "http/protobuf")
    except Exception as error:
        logs.telemetry_failed("Traces are off", error)
        return None


def _with_exporter(chosen: str, protocol: str) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if chosen != "otlp" or protocol not in _EXPORTERS:
        raise ValueError(
            f"rehost has no exporter {chosen} for {protocol}. Set OTEL_TRACES_EXPORTER to otlp, "
            f"and OTEL_EXPORTER_OTLP_PROTOCOL to {' or '.join(_EXPORTERS)}."
        )
    resource = Resource.create({"service.name": "rehost"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = import_module(_EXPORTERS[protocol]).OTLPSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _otlp(setting: str) -> str:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}")
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}", "")
