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
from ..requests.rights import Rights
from . import changes, ownership, permissions, proposals, reports
from .changes import Change
from .ledger import Ledger
from .observation import Observation
from .reconciler import Reconciler
from .records import Kind, Record, Records

_KUBERNETES_VARIABLE = "KUBERNETES_SERVICE_HOST"
_ALL_RIGHTS = Rights()
_HIDDEN_STORE_ERROR = "The store has an error, which only a key with all names can read."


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

    def names(self, rights: Rights = _ALL_RIGHTS) -> dict[str, Any]:
        rights.require("read")
        own = sorted(ownership.own(self._ledger.records, rights).items())
        store = {"address": self._ledger.store.address, "error": self._ledger.error}
        if not rights.has_all_names:  # The store's error may name any record.
            store = {"address": None, "error": store["error"] and _HIDDEN_STORE_ERROR}
        return {
            "names": [reports.report(each, self._reconciler, self._seen) for _, each in own],
            "store": store,
        }

    def history(
        self, name: str, kind: Kind | None = None, rights: Rights = _ALL_RIGHTS
    ) -> dict[str, Any]:
        rights.require("read", name)
        if error := self._ledger.why_unknown((kind or "model", name)):
            raise Unavailable(error)
        record = _find(self._ledger.records, name, kind, rights)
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
                author.rights.require("deploy", name)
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
                # A link that leads outside `allow_sources` may have been added since.
                self._require_allowed(record)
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
        author.rights.require("deploy", name)
        permissions.require_enabled(self._settings.allow_sources)
        self._require_lasting_store()

        def work(records: Records) -> list[Change]:
            found = [_find(records, name, kind, author.rights)]
            # Removing a model also removes the endpoint of the same name.
            if not kind and found[0].kind == "model" and ("endpoint", name) in records:
                found = [each for each in [records["endpoint", name]] if each.wanted] + found
            for record in found:
                self._require_trusted(author, record)
            made = []
            for record in found:
                ownership.require_unused_by_others(records, record, author.rights)
                made.append(changes.remove(records, record))
            return made

        return _answer(self._ledger.change(work))

    def set_workers(self, author: Author, name: str, workers: int) -> Any:
        """Store the worker count for future replicas. The ingress updates the running replicas."""

        def work(records: Records, record: Record) -> Change:
            record.workers = workers
            return Change(name, "model", "update", record.serving_number, ["workers"])

        return self._change(author, name, "model", work)

    def context(self) -> proposals.Context:
        """Return the context for validating a deploy.

        Raises if the store would not keep a deploy.
        """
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
        author.rights.require("deploy", name)

        def on_record(records: Records) -> list[Change]:
            record = _find(records, name, kind, author.rights)
            self._require_trusted(author, record)
            loading, change = record.loading, work(records, record)
            if record.kind == "endpoint" and record.loading not in (None, loading):
                ownership.require_own_members(records, name, author.rights)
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


def _find(records: Records, name: str, kind: Kind | None, rights: Rights) -> Record:
    """Find a record among those of the caller's key, so that an error suggests no other names."""
    return changes.find(ownership.own(records, rights), name, kind)


def _answer(made: list[Change]) -> dict[str, Any]:
    return {"changes": list(map(asdict, made))}
