"""The one call that every protocol makes: a request for a name, an endpoint's or a model's."""

import asyncio
import random
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ....configs import ModelArgs
from ....configs.endpoint import DEFAULT_VARIANT, Async, Endpoint, is_model, models_of
from ....configs.errors import suggest
from ....handlers import Request, RequestError, Response
from ....handlers.errors import BadRequest, ModelNotFound, NotFound, TimedOut, Unavailable
from ...cluster.model_info import ModelInfo
from ...requests import targets
from ...requests.budget import Budget
from ...requests.deferred import Order, Progress, Receipt
from ...requests.senders import Relay, Sender, whole
from ..registry import ModelRegistry
from . import copies
from .backlog import Backlog
from .backlogs import Backlogs
from .capture import Captures
from .counts import Counts
from .shadow import Shadower

Wishes = dict[str, str]  # the headers of `targets` that are yet to be honoured

_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_OF_THE_BODY = ("content-type", "content-length", "content-encoding")
_UNKNOWN_MODEL = ModelInfo.of(ModelArgs(source="?"))
_MAX_STRANGERS = 1024


class EndpointRouter:
    def __init__(
        self, endpoints: Mapping[str, Endpoint], models: ModelRegistry, budget: Budget
    ) -> None:
        self.endpoints, self._models = endpoints, models
        self._counts, self._copies = Counts(), Budget(copies.BUDGET_MB)
        self._strangers: set[str] = set()
        self._leaves = {name: models_of(name, endpoints) for name in endpoints}
        captured = {name: each.capture for name, each in endpoints.items() if each.capture}
        self._captures = Captures(captured, self._counts)
        self._shadowers: dict[str, Shadower] = {}
        for name, each in endpoints.items():
            if each.shadow:
                call = partial(self._call_shadow, name, each.shadow.model)
                self._shadowers[name] = Shadower(name, each.shadow, call, self._counts)

        def start(name: str, settings: Async, is_current: bool) -> Backlog:
            leaves = self._leaves.get(name, [name])
            return Backlog(name, settings, leaves, self, models, budget, self._counts, is_current)

        later = {name: each.asynchronous for name, each in endpoints.items() if each.asynchronous}
        self._backlogs = Backlogs(later, start)

    async def invoke(self, name: str, sender: Sender, request: Request) -> Response:
        if name not in self.endpoints:
            return await self._models.invoke(await self._models.named(name), sender, request)
        wishes = {key: request.headers[key] for key in targets.NAMES if key in request.headers}
        return await self._call_endpoint(name, sender, request, wishes)

    async def accept(self, name: str, order: Order) -> Receipt:
        await self._require_asynchronous(name)
        await self._backlogs.is_noted.wait()
        return await self._backlogs.current[name].accept(order)

    async def progress(self, name: str, request_id: str) -> Progress:
        await self._require_asynchronous(name)
        for backlog in self._backlogs.of(name):
            if (found := await backlog.progress(request_id)).state != "unknown":
                return found
        return Progress("unknown")

    async def has_own_targets(self, name: str) -> bool:
        """Whether TargetModel is to be looked up within this name, and not on the whole server."""
        if name in self.endpoints:
            return True
        if name not in self._models.states and name not in self._strangers:
            await self._models.fresh()  # It may be new.
            if len(self._strangers) < _MAX_STRANGERS:
                self._strangers.add(name)
        return self._info(name).multi_model

    def max_body_mb(self, name: str | None = None) -> float:
        """The most that any model takes, or any of an endpoint's."""
        names = self._leaves.get(name, [name]) if name else self._models.states
        return max((self._info(each).max_body_mb for each in names), default=1)

    def describe(self, name: str) -> dict[str, Any]:
        states, leaves = self._models.states, models_of(name, self.endpoints, shadows=True)
        statuses = {each: states[each].status if each in states else "unknown" for each in leaves}
        answering = {statuses[each] for each in self._leaves[name]}
        unknown = [self._no_model(name, each) for each in leaves if each not in states]
        status = "loading" if "loading" in answering else "ready"
        found = {
            "endpointName": name,
            "status": "failed" if answering & {"failed", "unknown"} else status,
            **self.endpoints[name].model_dump(exclude_unset=True, by_alias=True),
            "models": statuses,
            "lastError": " ".join(unknown) or self._counts.last_errors.get(name),
        }
        if backlogs := self._backlogs.of(name):
            found["backlog"] = sum(each.size for each in backlogs)
            if problem := backlogs[0].lacking_right:
                found |= {"status": "failed", "lastError": problem}
        return found

    async def close(self) -> None:
        await asyncio.gather(self._backlogs.close(), self._captures.close())

    async def _require_asynchronous(self, name: str) -> None:
        if name not in self._backlogs.current:
            if name not in self.endpoints:
                await self._models.named(name)
            raise BadRequest(
                f"{name} does not take InvokeEndpointAsync. Give an endpoint of that name the key "
                "`async`, or use InvokeEndpoint."
            )

    async def _call(
        self, owner: str, reference: str, sender: Sender, request: Request, wishes: Wishes
    ) -> Response:
        if not is_model(reference, owner, self.endpoints):
            return await self._call_endpoint(reference, sender, request, wishes)
        try:
            state = await self._models.named(reference)
        except ModelNotFound:
            raise Unavailable(self._no_model(owner, reference)) from None
        self._require_honoured(owner, [reference], wishes)
        return await self._models.invoke(state, sender, request)

    async def _call_shadow(
        self, owner: str, reference: str, sender: Sender, request: Request
    ) -> Response:
        offered = self._takes(owner, reference) - {targets.VARIANT}
        wishes = {key: request.headers[key] for key in offered if key in request.headers}
        return await self._call(owner, reference, sender, request, wishes)

    async def _call_endpoint(
        self, name: str, sender: Sender, request: Request, wishes: Wishes
    ) -> Response:
        variant, reference, wishes = self._choose(name, wishes)
        followers = [
            each
            for each in (self._captures.capturers.get(name), self._shadowers.get(name))
            if each and request.method == "POST" and random.random() * 100 < each.percent
        ]
        copy = None
        try:
            if followers:
                sender.timeout_s = self._longest_timeout_s(name)
                body = await sender.read_body(self.max_body_mb(name))
                copy = copies.Copy(replace(request, body=body), followers, self._copies)
                sender = Relay(body, sender)
                del body
            if reference:
                response = await self._call(name, reference, sender, request, wishes)
            else:
                response = await self._run_pipeline(name, sender, request, wishes)
        except BaseException as error:
            if copy:
                copy.drop()
            if isinstance(error, RequestError):
                self._counts.request(name, variant or DEFAULT_VARIANT, error.status)
            raise
        inner = dict(response.headers).get(targets.INVOKED_VARIANT, DEFAULT_VARIANT)
        variant = variant or (inner if reference in self.endpoints else DEFAULT_VARIANT)
        response.headers = [pair for pair in response.headers if pair[0] != targets.INVOKED_VARIANT]
        response.headers.append((targets.INVOKED_VARIANT, variant))
        self._counts.request(name, variant, response.status)
        if copy:
            copy.follow(response, variant)
        return response

    def _choose(self, name: str, wishes: Wishes) -> tuple[str | None, str | None, Wishes]:
        """The variant if it has any, where the request goes, and the wishes that are left."""
        endpoint, wishes = self.endpoints[name], dict(wishes)
        if variants := endpoint.variants:
            weights = [each.weight for each in variants.values()]
            chosen = wishes.pop(targets.VARIANT, "") or random.choices(list(variants), weights)[0]
            if chosen not in variants:
                raise targets.unknown(targets.VARIANT, chosen, name, suggest(chosen, variants))
            return chosen, variants[chosen].model, wishes
        if named := endpoint.targets:
            header = targets.COMPONENT if targets.COMPONENT in wishes else targets.CONTAINER
            if not (chosen := wishes.pop(header, "")):
                raise BadRequest(
                    f"{name} needs an InferenceComponentName or a TargetContainerHostname. "
                    f"{suggest('', named)}"
                )
            if chosen not in named:
                raise targets.unknown(header, chosen, name, suggest(chosen, named))
            return None, named[chosen], wishes
        return None, endpoint.model, wishes

    async def _run_pipeline(
        self, name: str, sender: Sender, request: Request, wishes: Wishes
    ) -> Response:
        endpoint = self.endpoints[name]
        if request.path or request.method != "POST":
            raise NotFound(f"{name} is a pipeline, which takes only a POST of its input.")
        self._require_honoured(name, endpoint.pipeline, wishes)
        limit_s = endpoint.timeout_s or self._longest_timeout_s(name)
        sender.timeout_s, max_mb = limit_s, self.max_body_mb(name)
        response = Response(await sender.read_body(max_mb))
        accept = {key: value for key, value in request.headers.items() if key == "accept"}
        headers = {key: value for key, value in request.headers.items() if key != "accept"}
        stage = endpoint.pipeline[0]
        try:
            async with asyncio.timeout(limit_s):
                for number, stage in enumerate(endpoint.pipeline, 1):
                    is_last = number == len(endpoint.pipeline)
                    step = replace(request, headers=headers | accept if is_last else headers)
                    own = {key: wishes[key] for key in self._takes(name, stage) & wishes.keys()}
                    relay, response.body = Relay(response.body, sender), b""
                    response = await self._call(name, stage, relay, step, own)
                    if is_last or response.status >= 300:
                        break
                    headers = _handed_on(headers, await whole(response, max_mb))
        except TimeoutError:
            raise TimedOut(
                f"The pipeline was still at {stage} after its timeout_s ({limit_s:g} s)."
            ) from None
        return response

    def _require_honoured(self, owner: str, references: list[str], wishes: Wishes) -> None:
        for header, value in wishes.items():
            is_usual = (header, value) == (targets.VARIANT, DEFAULT_VARIANT)
            if not (is_usual or any(header in self._takes(owner, each) for each in references)):
                raise targets.unknown(header, value, owner)

    def _takes(self, owner: str, reference: str) -> set[str]:
        """The headers that mean something there."""
        if is_model(reference, owner, self.endpoints):
            return {targets.MODEL} if self._info(reference).multi_model else set()
        endpoint = self.endpoints[reference]
        return set().union(
            {targets.VARIANT} if endpoint.variants else (),
            {targets.COMPONENT, targets.CONTAINER} if endpoint.targets else (),
            *(self._takes(reference, each) for each in endpoint.answering),
        )

    def _longest_timeout_s(self, name: str) -> float:
        return max(self._info(each).timeout_s for each in self._leaves[name])

    def _info(self, model: str) -> ModelInfo:
        state = self._models.states.get(model)
        return state.info if state else _UNKNOWN_MODEL

    def _no_model(self, owner: str, model: str) -> str:
        return (
            f"The endpoint {owner} names the model {model!r}, which does not exist. "
            f"{suggest(model, self._models.states)}"
        )


def _handed_on(headers: Mapping[str, str], reply: Response) -> dict[str, str]:
    """The headers of the request that a stage's reply becomes."""
    kept = {key: value for key, value in headers.items() if key not in _OF_THE_BODY}
    said = {key.lower(): value for key, value in reply.headers}
    said["content-type"] = reply.content_type or ""
    return kept | {key: said[key] for key in (*_OF_THE_BODY, _ATTRIBUTES) if said.get(key)}
