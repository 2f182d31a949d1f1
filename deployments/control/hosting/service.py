"""Answers calls to the hosting API, and advances the changes that they started."""

import json
import logging
from collections.abc import Callable
from functools import partial

from ....configs import IngressArgs
from ....handlers.errors import summary
from ...jobs.transform.drivers import Drivers
from ...requests import hosting_body
from ...requests.hosting_call import Call
from ...requests.log_sources import LOGS, Source
from .. import permissions
from ..ledger import Ledger
from ..observation import Observation
from ..operations import Operations
from ..records import Records
from ..resources import Resource, ResourceKind, Resources
from . import autoscaling, components, definitions, endpoints, log_groups, scaling, tags, transforms
from .account import Account, Due
from .transform_runs import TransformRuns

log = logging.getLogger("rehost")

GROUPS = [
    each.OPERATIONS for each in (definitions, endpoints, components, autoscaling, tags, transforms)
]

_GROUP_OF = {(group.service, name): group for group in GROUPS for name in group.by_name}
_UNDER_WAY = ("Creating", "Updating", "Deleting", "Changing", *transforms.UNFINISHED)
# Has all rights, since the original call was authorized.
_CONCLUSION = Call("sagemaker", "Conclude")


class Hosting:
    """The hosting API. Its methods block, and only control's single thread calls them."""

    def __init__(
        self, settings: IngressArgs, ledger: Ledger, drivers: Drivers | None = None
    ) -> None:
        self._settings, self._ledger = settings, ledger
        self._runs = TransformRuns(drivers or Drivers(), settings.allow_sources)
        self._due: dict[ResourceKind, Callable[[Account, Resource], Due]] = {
            "endpoint": endpoints.due,
            "inference-component": components.due,
            "scalable-target": scaling.due,
            "transform-job": self._runs.due,
        }
        self.is_busy = False  # whether the last step changed something, so that another is due soon

    @property
    def is_waiting(self) -> bool:
        return any(each.status in _UNDER_WAY for each in self._ledger.resources.values())

    def answer(self, call: Call, operations: Operations, seen: Observation) -> bytes | list[Source]:
        """Answer a call.

        If this raises, nothing has changed. For a call about logs, return only their sources, which
        the ingress then reads.
        """
        ledger = self._ledger
        if call.service == LOGS:
            account = self._account(call, operations, seen, ledger.records, ledger.resources)
            return log_groups.sources(account, **json.loads(call.body))
        if not (group := _GROUP_OF.get((call.service, call.operation))):
            served = [name for service, name in _GROUP_OF if service == call.service]
            raise hosting_body.unknown(call, served)
        call.rights.require("deploy" if call.is_change else "read")
        if call.is_change:
            permissions.require_enabled(self._settings.allow_sources)
            operations.context()  # This raises if the store would not keep the change.
        request = hosting_body.request_of(call, group.fields)

        def run(records: Records, resources: Resources) -> bytes:
            account = self._account(call, operations, seen, records, resources)
            return json.dumps(group.by_name[call.operation](account, request)).encode()

        return ledger.change_both(run) if call.is_change else run(ledger.records, ledger.resources)

    def step(self, operations: Operations, seen: Observation) -> None:
        self.is_busy = False
        self._runs.follow(self._ledger.resources)
        if self._ledger.error or seen.is_stopping:
            return
        ledger = self._ledger
        account_of = partial(self._account, _CONCLUSION, operations, seen)
        # Reuse it, since it caches the parsed routes.
        account = account_of(ledger.records, ledger.resources)
        for key in list(ledger.resources):
            if key[0] not in self._due or not (resource := ledger.resources.get(key)):
                continue
            try:
                if work := self._due[key[0]](account, resource):
                    ledger.change_both(partial(_conclude, work, account_of), is_conclusion=True)
                    account, self.is_busy = account_of(ledger.records, ledger.resources), True
            except Exception as error:  # One resource must not hold up the others.
                log.error("The %s %s cannot be carried on: %s", *key, summary(error))
                account = account_of(ledger.records, ledger.resources)

    def close(self) -> None:
        self._runs.close()

    def _account(
        self,
        call: Call,
        operations: Operations,
        seen: Observation,
        records: Records,
        resources: Resources,
    ) -> Account:
        error = None if self._ledger.is_whole else self._ledger.error
        defaults = self._settings.default_args
        return Account(call, records, resources, seen, defaults, operations.context, error)


def _conclude(
    work: Callable[[Account], None],
    account_of: Callable[[Records, Resources], Account],
    records: Records,
    resources: Resources,
) -> None:
    work(account_of(records, resources))
