"""What callers can ask of control. The methods block, and one thread calls them."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...configs import ConfigError, IngressArgs, ModelArgs
from ...handlers.errors import BadRequest, Conflict, Forbidden, Unavailable
from ..cluster.model_info import salvaged
from ..cluster.state import is_canary
from ..requests.author import Author
from . import changes, permissions, proposals, reports
from .changes import Change
from .ledger import Ledger
from .observation import Observation
from .reconciler import Reconciler
from .records import Kind, Record, Records

_KUBERNETES_VARIABLE = "KUBERNETES_SERVICE_HOST"


class Operations:
    def __init__(
        self,
        settings: IngressArgs,
        folder: Path,
        ledger: Ledger,
        reconciler: Reconciler,
        seen: Observation,
    ) -> None:
        self._settings, self._folder = settings, folder
        self._ledger, self._reconciler, self._seen = ledger, reconciler, seen

    def names(self) -> dict[str, Any]:
        records = [record for _, record in sorted(self._ledger.records.items())]
        return {
            "names": [reports.report(each, self._reconciler, self._seen) for each in records],
            "store": {"address": self._ledger.store.address, "error": self._ledger.error},
        }

    def history(self, name: str, kind: Kind | None = None) -> dict[str, Any]:
        if error := self._ledger.why_unknown((kind or "model", name)):
            raise Unavailable(error)
        record = changes.find(self._ledger.records, name, kind)
        return reports.report(record, self._reconciler, self._seen)

    def deploy(self, author: Author, given: Mapping[str, Any], only_new: bool = False) -> Any:
        """With `only_new`, a name that is in use is refused, as the containers' APIs do."""
        try:
            proposal = proposals.Proposal.parse(given)
        except ConfigError as error:
            raise BadRequest(str(error).replace("args.", "", 1)) from None
        context = self.context()

        def work(records: Records) -> list[Change]:
            for name in proposal.models if only_new else ():
                if (record := records.get(("model", name))) and (
                    record.wanted or record.follows_file
                ):
                    raise Conflict(
                        f"The name {name!r} is taken. Unload that model first, or choose another."
                    )
            draft = copy.deepcopy(records) if proposal.dry_run else records
            return proposals.apply(draft, proposal, author, context)

        return _answer(self._ledger.change(work))

    def reload(self, author: Author, name: str, kind: Kind | None = None) -> Any:
        listed = self._seen.file.get(("model", name))

        def work(records: Records, record: Record) -> Change:
            if record.serving and not record.follows_file:
                self._require_allowed(record)  # Its folder may have gained a link since.
            return changes.reload(record, listed and listed.entry, author)

        return self._change(author, name, kind, work)

    def promote(
        self, author: Author, name: str, kind: Kind | None = None, percent: float | None = None
    ) -> Any:
        return self._change(author, name, kind, lambda _, record: changes.promote(record, percent))

    def rollback(
        self, author: Author, name: str, kind: Kind | None = None, to: int | None = None
    ) -> Any:
        return self._change(
            author, name, kind, lambda _, record: changes.rollback(record, to, author)
        )

    def remove(self, author: Author, name: str, kind: Kind | None = None) -> Any:
        permissions.require_enabled(self._settings.allow_sources)
        self._require_lasting_store()

        def work(records: Records) -> list[Change]:
            found = [changes.find(records, name, kind)]
            # An endpoint that has its model's name goes with that model.
            if not kind and found[0].kind == "model" and ("endpoint", name) in records:
                found = [each for each in [records["endpoint", name]] if each.wanted] + found
            for record in found:
                self._require_trusted(author, record)
            return [changes.remove(records, record) for record in found]

        return _answer(self._ledger.change(work))

    def set_workers(self, author: Author, name: str, workers: int) -> Any:
        """For the replicas that start later. The ingress tells those that are running."""

        def work(records: Records, record: Record) -> Change:
            record.workers = workers
            return Change(name, "model", "update", record.serving_number, ["workers"])

        return self._change(author, name, "model", work)

    def context(self) -> proposals.Context:
        """What a deploy is judged by. Raises if no deploy would last."""
        self._require_lasting_store()
        unmanaged = [
            name
            for name, app in self._seen.applications.items()
            if not (app.build or is_canary(name) or ("model", name) in self._seen.file)
        ]
        return proposals.Context(
            self._settings.allow_sources,
            ModelArgs.parse({"source": "?", **self._settings.default_args}),
            self._folder,
            self._seen.others.union(unmanaged),
            unmanaged,
            self._seen.applications,
            self._ledger.store.can_keep_secrets,
        )

    def _change(
        self,
        author: Author,
        name: str,
        kind: Kind | None,
        work: Callable[[Records, Record], Change],
    ) -> Any:
        def on_record(records: Records) -> list[Change]:
            record = changes.find(records, name, kind)
            self._require_trusted(author, record)
            loading, change = record.loading, work(records, record)
            if (added := record.loading) and added is not loading and not added.file_digest:
                self._require_lasting_store()
                permissions.require_storable(name, added.entry, self._ledger.store.can_keep_secrets)
            return [change]

        return _answer(self._ledger.change(on_record))

    def _require_trusted(self, author: Author, record: Record) -> None:
        """On a server that is open to anyone, callers change only what they could have deployed."""
        if author.rights.is_anonymous:
            self._require_allowed(record)

    def _require_allowed(self, record: Record) -> None:
        prefixes = self._settings.allow_sources
        permissions.require_enabled(prefixes)
        if record.kind == "model":
            args = (record.serving or record.revisions[-1]).entry.get("args", {})
            permissions.allowed_source(salvaged(args).anchored(self._folder).source, prefixes)

    def _require_lasting_store(self) -> None:
        if not self._settings.state and _KUBERNETES_VARIABLE in os.environ:
            raise Forbidden(
                "On Kubernetes a deploy at run time would be lost with the head's pod. Set the "
                "ingress's `state` to an S3 prefix, or to a folder on a volume."
            )


def _answer(made: list[Change]) -> dict[str, Any]:
    return {"changes": list(map(asdict, made))}
