"""BatchAPI: the HTTP side that takes jobs, and the worker that runs their batches."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any
from urllib.parse import parse_qsl

from ....configs.cortex import Api
from ....sources import SourceError, cache
from ...codecs import media, text
from ...errors import BadRequest, RequestError, TooLarge
from ...interface import Handler, Request, Response
from ...jobs import Job, JobStatus, JobWorker
from ...planning.archive import Archive
from ...worker.placement import Placement
from .items import SOURCES, Items, positive
from .payloads import CORS
from .predictors import Predictor
from .storage import Storage

MAX_SUBMISSION_BYTES = 10 << 20
MAX_WORKERS = 1000
_FIELDS = {"workers", "config", "timeout", "sqs_dead_letter_queue", *SOURCES}
_WORKER_STATES = ("pending", "initializing", "running", "succeeded", "failed", "stalled")


class Submissions(Handler):
    batching = "a BatchAPI: each job's batches run on workers of its own"
    threads = 4  # A dry run that lists a large bucket must not hold up the status calls.

    def __init__(self, api: Api, archive: Archive, placement: Placement) -> None:
        self._api, self._storage = api, Storage.of(archive)
        self._jobs = placement.jobs

    def serves(self, method: str, path: str) -> bool:
        return (method, path) == ("POST", "") or (
            method in ("GET", "DELETE") and path.count("/") < 2
        )

    def handle(self, request: Request) -> Response:
        query = dict(parse_qsl(request.query))
        if request.method == "POST":
            return self._submit(request, query.get("dryRun", "").lower() == "true")
        if not (job_id := query.get("jobID") or request.path.lstrip("/")):
            raise BadRequest("the query parameter jobID is required")
        status = (
            self._jobs.stop(job_id) if request.method == "DELETE" else self._jobs.status(job_id)
        )
        if status is None:
            raise BadRequest(f"unable to find job {job_id[:40]} of {self._api.name}")
        if request.method == "GET":
            return _json(self._report(status))
        if status.state != "stopped":
            raise BadRequest(f"job {job_id} is not in progress: it ended as {status.state}")
        return _json({"message": f"stopped job {job_id}"})

    def error_response(self, error: RequestError, request: Request) -> Response:
        body = {"kind": error.kind, "message": f"{error.message} (request {request.id})"}
        return _json(body, 400 if isinstance(error, BadRequest) else error.status)

    def _submit(self, request: Request, dry_run: bool) -> Response:
        if len(request.body) > MAX_SUBMISSION_BYTES:
            raise TooLarge("a submission is limited to 10 MiB; use delimited_files for more items")
        fields = text.read_json(request.body, request.content_type)
        if not isinstance(fields, dict) or fields.keys() - _FIELDS:
            raise BadRequest(
                f"the submission must be a JSON object with only {', '.join(sorted(_FIELDS))}"
            )
        for key in ("config", "sqs_dead_letter_queue"):
            if not isinstance(fields.get(key) or {}, dict):
                raise BadRequest(f"{key} must be an object")
        if (workers := positive(fields, "workers")) > MAX_WORKERS:
            raise BadRequest(f"workers is limited to {MAX_WORKERS}")
        timeout = None if fields.get("timeout") is None else positive(fields, "timeout")
        retries = fields.get("sqs_dead_letter_queue")
        attempts = (
            positive(retries, "max_receive_count", "sqs_dead_letter_queue.") if retries else 1
        )
        items = Items.parse(fields, self._storage)
        if dry_run:
            return _dry_run(items)
        identity = cache.digest(repr((self._api.name, self._api.code, self._api.models)))
        spec = {
            # The id decreases with time, so that newer jobs sort first.
            "job_id": f"{2**63 - 1 - time.time_ns():016x}",
            "api_name": self._api.name,
            "kind": "BatchAPI",
            "workers": workers,
            "config": fields.get("config") or {},
            "timeout": timeout,
            "sqs_dead_letter_queue": retries,
            **dict.fromkeys(("api_id", "spec_id", "predictor_id"), identity),
            "sqs_url": "",
            "total_batch_count": 0,
            "start_time": _timestamp(time.time()),
        }
        described = {"submission": fields, "storage": self._storage.as_json()}
        self._jobs.start(Job(spec["job_id"], spec, __name__, described, workers, attempts, timeout))
        return _json(spec)

    def _report(self, status: JobStatus) -> dict[str, Any]:
        average = status.seconds / status.succeeded if status.succeeded else None
        job = {
            **status.spec,
            "status": f"status_{status.state}",
            "total_batch_count": status.total,
            "created_time": status.spec["start_time"],
            "end_time": status.ended and _timestamp(status.ended),
            "batches_in_queue": status.waiting,
            "batch_metrics": {
                "succeeded": status.succeeded,
                "failed": status.failed,
                "average_time_per_batch": average,
                "avg_time_per_batch": average,
            },
        }
        if status.state == "running":
            job["worker_counts"] = {**dict.fromkeys(_WORKER_STATES, 0), **status.workers}
        if status.error:
            job["error"] = status.error
        api = self._api
        described = {
            "name": api.name,
            "kind": "BatchAPI",
            "predictor": {"type": api.runtime, "path": api.code},
        }
        return {
            "job_status": job,
            "endpoint": f"{api.endpoint}?jobID={job['job_id']}",
            "api_spec": described,
        }


class Worker(JobWorker):
    batching = "one batch at a time"

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def run(self, batch_id: str, payload: Any) -> None:
        with self._predictor.holding_models():
            self._predictor.methods["POST"](
                payload=payload, batch_id=batch_id, headers=None, query_params=None
            )

    def complete(self) -> None:
        if self._predictor.on_job_complete:
            self._predictor.on_job_complete()


def batches(items: dict[str, Any]) -> Iterator[list[Any]]:
    """Called by the server, with the `items` of a job that `Submissions` started."""
    return Items.parse(items["submission"], Storage.from_json(items["storage"])).batches()


def _dry_run(items: Items) -> Response:
    try:
        files = list(items.files())
    except SourceError as error:
        raise BadRequest(str(error)) from None
    if not files and items.source != "item_list":
        raise BadRequest("no file matches s3_paths, includes and excludes")
    lines = "".join(f"{line}\n" for line in [*files, "validations passed"])
    return Response(lines.encode(), "text/plain; charset=utf-8", headers=[CORS])


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value).encode(), media.JSON, status, [CORS])


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")
