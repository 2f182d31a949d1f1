"""Writes requests and their answers in the layout of SageMaker's Data Capture."""

import asyncio
import base64
import json
import logging
import re
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from weakref import WeakSet

from ....configs.endpoint import Capture
from ....handlers.codecs import media
from ....handlers.errors import summary
from ....sources import SourceError
from ...cluster import ray_private
from ...requests import targets
from ...requests.background import blocking, spawn
from .copies import Copy
from .counts import Counts
from .spool import Spool

log = logging.getLogger("rehost")

_EVERY_S = 5
_CLOSING_S = 10
# Records have their own thread, since a stalled S3 can occupy all of the storage threads.
_SPOOLING = ThreadPoolExecutor(1, thread_name_prefix="capture")
_METADATA = {
    "x-amzn-sagemaker-inference-id": "inferenceId",
    targets.MODEL: "targetModel",
    targets.COMPONENT: "inferenceComponentName",
    targets.CONTAINER: "targetContainerHostname",
}


class Captures:
    """Uploads this ingress's captures, and those that earlier ingresses left on the node's disk."""

    def __init__(self, counts: Counts) -> None:
        self._server, self._counts = str(ray_private.launch_folder()), counts
        self._own: dict[str, Spool] = {}  # by spool name
        # A capturer lives for as long as a dispatcher, or a request in flight, refers to it.
        self._capturers: WeakSet[Capturer] = WeakSet()
        self._sending: dict[str, asyncio.Task[None]] = {}  # by spool
        self._loop = spawn(self._keep_sending())

    def update(self, settings: Mapping[str, Capture]) -> dict[str, "Capturer"]:
        """Returns each endpoint's capturer. An unchanged destination keeps its spool."""
        capturers = {}
        for name, each in settings.items():
            try:
                spool = Spool(self._server, name, each.destination, each.kms_key)
            except Exception as error:
                self._counts.report(name, f"Nothing is captured: {summary(error)}")
            else:
                spool = self._own.setdefault(spool.name, spool)
                capturers[name] = Capturer(spool, each, self._counts)
        self._capturers.update(capturers.values())
        return capturers

    async def close(self) -> None:
        """Sends the last records. Those that cannot be sent in time stay on disk."""
        self._loop.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_S):
                await asyncio.gather(*self._sending.values())
                await asyncio.gather(*map(self._send, self._own.values()))

    async def _keep_sending(self) -> None:
        while True:
            spools = await self._left_behind() | self._own
            in_use = {each.spool.name for each in self._capturers}
            # Each spool has its own task, so that one stalled destination holds up no other.
            self._sending = {name: task for name, task in self._sending.items() if not task.done()}
            for name in spools.keys() - self._sending.keys():
                self._sending[name] = spawn(self._send(spools[name]))
                # If this last upload fails, `_left_behind` finds the spool again.
                if name not in in_use:
                    self._own.pop(name, None)
            await asyncio.sleep(_EVERY_S)

    async def _left_behind(self) -> dict[str, Spool]:
        """The spools on disk, except those of unrelated servers, which may use a different S3."""
        try:
            found = await blocking(list, Spool.on_disk())
        except Exception as error:
            log.debug("No earlier captures can be read: %s", summary(error))
            return {}
        destinations = {each.destination for each in self._own.values()}
        return {
            each.name: each
            for each in found
            if each.server == self._server or each.destination in destinations
        }

    async def _send(self, spool: Spool) -> None:
        try:
            await asyncio.wrap_future(_SPOOLING.submit(spool.seal))
            for path in await blocking(spool.sealed):
                if count := await blocking(spool.send, path):
                    self._counts.result("captured", spool.endpoint, "written", count)
        except Exception as error:
            # The file's name is left out, or each try would be logged as a new problem.
            cause = re.sub(r"/[^/\s]+/\d{4}(/\d\d){3}/\S+\.jsonl", "", summary(error))
            self._counts.report(spool.endpoint, f"Captures wait on disk: {cause}")


class Capturer:
    def __init__(self, spool: Spool, settings: Capture, counts: Counts) -> None:
        self.percent, self.spool = settings.percent, spool
        self._settings, self._counts = settings, counts
        self._encodings = {media.essence(kind): "CSV" for kind in settings.csv_types}
        self._encodings |= {media.essence(kind): "JSON" for kind in settings.json_types}

    def skip(self) -> None:
        self._counts.result("captured", self.spool.endpoint, "skipped")

    async def consume(self, copy: Copy) -> None:
        # A capture has no status, so a failure would replay as a success.
        if copy.response.status >= 300:
            return
        try:
            if await asyncio.wrap_future(_SPOOLING.submit(self._keep, copy)):
                return
            cause = f"the disk or max_disk_mb ({self._settings.max_disk_mb:g}) is full."
        except (OSError, SourceError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        self.skip()
        self._counts.report(self.spool.endpoint, f"Captures are skipped: {cause}")

    def _keep(self, copy: Copy) -> bool:
        called_at = datetime.fromtimestamp(copy.time, UTC)
        line = json.dumps(self._record(copy, called_at)).encode() + b"\n"
        folder = f"{copy.variant}/{called_at:%Y/%m/%d/%H}"
        return self.spool.append(folder, line, self._settings.max_disk_mb * 2**20)

    def _record(self, copy: Copy, called_at: datetime) -> dict[str, Any]:
        request, response, data = copy.request, copy.response, {}
        if self._settings.input:
            data["endpointInput"] = self._part("INPUT", request.body, request.content_type)
        if self._settings.output:
            data["endpointOutput"] = self._part("OUTPUT", response.body, response.content_type)
        about: dict[str, Any] = {"eventId": str(uuid.uuid4())}
        about |= {
            name: request.headers[key] for key, name in _METADATA.items() if key in request.headers
        }
        if attributes := request.headers.get("x-amzn-sagemaker-custom-attributes"):
            about["customAttributes"] = [attributes]
        about["inferenceTime"] = f"{called_at:%Y-%m-%dT%H:%M:%SZ}"
        return {"captureData": data, "eventMetadata": about, "eventVersion": "0"}

    def _part(self, mode: str, body: bytes, content_type: str | None) -> dict[str, Any]:
        part = {"observedContentType": content_type, "mode": mode}
        if encoding := self._encodings.get(media.essence(content_type)):
            with suppress(UnicodeError):
                return part | {"data": body.decode(), "encoding": encoding}
        return part | {"data": base64.b64encode(body).decode(), "encoding": "BASE64"}
