"""The `context` that Multi Model Server and TorchServe hand to user code."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Dict

from ...interface import Request, Response
from ...planning.archive import Archive
from ...worker.placement import Placement
from .metrics import MetricsStore
from .partial import Partial


class _CaseInsensitiveHeaders(Dict[str, str]):
    """Headers with case-insensitive lookup, because the proxy loses the sender's capitalisation."""

    def __missing__(self, key: str) -> str:
        if key == key.lower() or not super().__contains__(key.lower()):
            raise KeyError(key)
        return self[key.lower()]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and super().__contains__(key.lower())

    def get(self, key: str, default: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().get(key, super().get(key.lower(), default))


class Exchange(Partial):
    """One request and its reply so far. The original servers call this a request processor."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.sent_ahead: list[bytes] = []
        self._status: int | None = 200
        self._phrase: str | None = None
        self._reply_headers: dict[str, Any] = {}

    @cached_property
    def _request_headers(self) -> dict[str, Any]:
        return _CaseInsensitiveHeaders(self.request.headers)

    def response(self) -> Response:
        """The status and headers that user code has set so far."""
        response = Response(status=int(self._status or 200))
        for name, value in self._reply_headers.items():
            if name.lower() == "content-type":
                response.content_type = value
            else:
                response.headers.append((name, str(value)))
        return response

    def get_request_properties(self) -> dict[str, Any]:
        return self._request_headers

    def get_request_property(self, key: str) -> Any:
        return self._request_headers.get(key)

    def report_status(self, code: int | None, reason_phrase: str | None = None) -> None:
        self._status, self._phrase = code, reason_phrase

    def get_response_status_code(self) -> int | None:
        return self._status

    def get_response_status_phrase(self) -> str | None:
        return self._phrase

    def add_response_property(self, key: str, value: Any) -> None:
        self._reply_headers[key] = value

    def get_response_headers(self) -> dict[str, Any]:
        return self._reply_headers

    def get_response_header(self, key: str) -> Any:
        return self._reply_headers.get(key)


def _sequence_header(part: str) -> str:
    return os.getenv(f"TS_REQUEST_SEQUENCE_{part.upper()}", f"ts_request_sequence_{part}")


class Context(Partial):
    """The same context serves every request, because a script may keep a reference to it."""

    def __init__(
        self,
        archive: Archive,
        placement: Placement,
        manifest: dict[str, Any] | None = None,
        batch_size: int = 1,
    ) -> None:
        self.model_name = placement.name
        self.manifest = manifest or {"model": {"modelName": placement.name}}
        self.model_yaml_config: dict[str, Any] = {}
        self.metrics = MetricsStore(placement.metrics, placement.name)
        limits_pixels = os.getenv("TS_LIMIT_MAX_IMAGE_PIXELS", "true").lower() == "true"
        self.system_properties = {
            "model_dir": str(archive.root),
            "gpu_id": 0 if placement.gpu else None,
            "batch_size": batch_size,
            "server_name": "MMS",
            "server_version": "1.1.11",
            "limit_max_image_pixels": limits_pixels,
        }
        self.stopping_criteria = None  # Only continuous batching reads this, and rehost refuses it.
        self.header_key_sequence_id = _sequence_header("id")
        self.header_key_sequence_start = _sequence_header("start")
        self.header_key_sequence_end = _sequence_header("end")
        self._current_exchanges: ContextVar[Sequence[Exchange]] = ContextVar("exchanges")
        self.latest: Sequence[Exchange] = ()

    def begin(self, requests: Sequence[Request]) -> Sequence[Exchange]:
        self.stand_for([Exchange(request) for request in requests])
        return self.latest

    def stand_for(self, exchanges: Sequence[Exchange]) -> None:
        self.latest = exchanges
        self._current_exchanges.set(exchanges)

    @property
    def request_processor(self) -> Sequence[Exchange]:
        # A request that paused for a batch still sees its own exchanges. A thread that the script
        # starts has none, and sees those of the latest request.
        return self._current_exchanges.get(self.latest)

    @property
    def request_ids(self) -> dict[int, str]:
        return {index: each.request.id for index, each in enumerate(self.request_processor)}

    def get_request_id(self, idx: int = 0) -> str | None:
        return self.request_ids.get(idx)

    def get_sequence_id(self, idx: int) -> str | None:
        return self.get_request_header(idx, self.header_key_sequence_id)

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, str]:
        return self.request_processor[idx].get_request_properties()

    def set_response_header(self, idx: int, key: str, value: Any) -> None:
        self.request_processor[idx].add_response_property(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self.request_processor[idx].get_response_headers()

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self.get_response_headers(idx).get("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self.request_processor:  # There is no request while the model loads.
            self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for exchange in self.request_processor:
            exchange.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int | None, str | None]:
        exchange = self.request_processor[idx]
        return exchange.get_response_status_code(), exchange.get_response_status_phrase()
