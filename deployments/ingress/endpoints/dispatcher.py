"""Takes a request from an endpoint's name to a model."""

import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ....configs import ModelArgs
from ....configs.endpoint import DEFAULT_VARIANT, Endpoint, is_model, models_of
from ....handlers import RequestError, Response
from ....handlers.errors import BadRequest, ModelNotFound, NotFound, Unavailable
from ...cluster.model_info import ModelInfo
from ...control.split import Split, routes_of
from ...requests import targets
from ...requests.budget import Budget
from ...requests.pending import LEAVING, PendingRequest
from ...telemetry.outcomes import CALLER_LEFT
from ..registry import ModelRegistry
from . import pipeline
from .copies import Consumer, Copy
from .counts import Counts, Hop
from .target_rules import Headers, TargetRules, weighted_members

_UNKNOWN_MODEL = ModelInfo.of(ModelArgs(source="?"))


class ModelGone(Unavailable):
    """An endpoint's model does not exist, or was removed or lost before the request began."""

    # The endpoints that the request passed through. They count the error only if it is not retried.
    hops: tuple[Hop, ...] = ()


class Dispatcher:
    """Routes by one version of the routing table, which never changes under a request.

    Throughout, `target_headers` are the request's headers, such as TargetVariant, that no endpoint
    on its way has acted on yet.
    """

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        models: ModelRegistry,
        counts: Counts,
        copies_budget: Budget,
        latest: Callable[[], "Dispatcher"],
    ) -> None:
        self.endpoints, self._models = dict(endpoints), models
        # A bound method would form a reference cycle, which would keep old capturers alive.
        self._rules = TargetRules(self.endpoints, partial(_is_multi_model, models))
        self._serving = {name: routes_of(each)[0] for name, each in endpoints.items()}
        self._counts, self._copies_budget, self._latest = counts, copies_budget, latest
        self.copy_consumers: dict[str, list[Consumer]] = {name: [] for name in endpoints}
        self.problems: dict[str, str] = {}  # why an endpoint cannot serve, by name
        self._answering: dict[str, list[str]] = {}
        for name in endpoints:
            try:
                models_of(name, endpoints, shadows=True)
                self._answering[name] = models_of(name, endpoints)
            except RecursionError:
                self._answering[name] = []
                self.problems[name] = (
                    f"The endpoint {name} leads to endpoints that form a cycle. Change one of them."
                )

    def models_of(self, name: str) -> list[str]:
        """Return the models that may contribute to this name's responses."""
        return self._answering.get(name, [name])

    def serving_models_of(self, name: str) -> list[str]:
        """As `models_of`, without those that only a canary's route leads to."""
        if name not in self.endpoints or name in self.problems:
            return self.models_of(name)
        return models_of(name, self._serving)

    def max_body_mb(self, name: str | None = None) -> float:
        """The largest limit among this name's models, or among all models."""
        names = self.models_of(name) if name else self._models.states
        return max((self.model_info(each).max_body_mb for each in names), default=1)

    async def invoke(self, name: str, pending: PendingRequest, is_stored: bool = False) -> Response:
        """Call an endpoint or a model by name.

        `is_stored` marks an asynchronous request, which never goes to a model that has taken over
        its endpoint's name.
        """
        if name not in self.endpoints:
            # An endpoint may get this name while a fresh table is fetched, or during the upload.
            try:
                state = await self._models.named(name)
                if name not in self._latest().endpoints:
                    return await self._models.invoke(state, pending)
            except ModelNotFound:
                if pending.begun or name not in self._latest().endpoints:
                    raise
            return await self._latest().invoke(name, pending)
        if name in self.problems:
            raise Unavailable(self.problems[name])
        headers = pending.request.headers
        target_headers = {key: headers[key] for key in targets.NAMES if key in headers}
        try:
            return await self._call_endpoint(name, pending, target_headers)
        except ModelGone as gone:
            # A release may replace an endpoint's model during an upload. A model that was only a
            # part of the endpoint, such as one stage, must not answer for all of it.
            latest = self._latest()
            is_now_a_model = name in self._models.states and name not in self.models_of(name)
            if (
                pending.answers
                or latest is self
                or not (name in latest.endpoints or (is_now_a_model and not is_stored))
            ):
                self._count_as_final(gone, pending)
                raise
        return await latest.invoke(name, pending, is_stored)

    async def call_shadow(self, owner: str, reference: str, pending: PendingRequest) -> Response:
        accepted = self._rules.accepted_headers(owner, reference) - {targets.VARIANT}
        headers = pending.request.headers
        target_headers = {key: headers[key] for key in accepted if key in headers}
        try:
            return await self._call(owner, reference, pending, target_headers)
        except ModelGone as gone:
            self._count_as_final(gone, pending)
            raise

    def _count_as_final(self, gone: ModelGone, pending: PendingRequest) -> None:
        for hop in gone.hops:
            self._counts.failed(hop, pending, gone)

    async def _call(
        self, owner: str, reference: str, pending: PendingRequest, target_headers: Headers
    ) -> Response:
        if not is_model(reference, owner, self.endpoints):
            return await self._call_endpoint(reference, pending, target_headers)
        try:
            state = await self._models.named(reference)
            self._rules.require_honoured(owner, [reference], target_headers)
            return await self._models.invoke(state, pending)
        except ModelNotFound:
            if self.model_info(reference).multi_model and self._models.can_serve(reference):
                raise  # The model exists, and lacks the archive that the caller named.
            raise ModelGone(self.missing_model(owner, reference)) from None

    async def _call_endpoint(
        self, name: str, pending: PendingRequest, target_headers: Headers
    ) -> Response:
        endpoint, hop = self.endpoints[name], Hop(name)
        if not isinstance(endpoint, Split):
            # Refuse a bad target before reading the body.
            self._rules.choose(name, endpoint, target_headers)
        consumers = [
            each
            for each in self.copy_consumers[name]
            if pending.request.method == "POST" and random.random() * 100 < each.percent
        ]
        copy = None
        try:
            if consumers:
                await pending.read_body(self.max_body_mb(name), self._longest_timeout_s(name))
                copy = Copy(pending.request, consumers, self._copies_budget)
            if isinstance(endpoint, Split):
                response = await self._call_split(endpoint, pending, target_headers, hop)
            else:
                tried = hop.tried
                response = await self._call_route(name, endpoint, pending, target_headers, tried)
        except BaseException as error:
            if copy:
                copy.drop()
            if isinstance(error, ModelGone):
                error.hops += (hop,)
            elif isinstance(error, RequestError):
                self._counts.failed(hop, pending, error)
            elif isinstance(error, LEAVING):
                self._counts.request(hop, pending, CALLER_LEFT)
            raise
        variant = hop.variant
        response.headers = [pair for pair in response.headers if pair[0] != targets.INVOKED_VARIANT]
        response.headers.append((targets.INVOKED_VARIANT, variant))
        self._counts.answered(hop, pending, response)
        if copy:
            copy.add_response(response, variant)
        return response

    async def _call_split(
        self, split: Split, pending: PendingRequest, target_headers: Headers, hop: Hop
    ) -> Response:
        """Send the request to the serving route or the canary's, chosen at random by their shares.

        If that route's model is gone and no model has answered yet, try the other route.
        """
        name, tried, old, new = hop.endpoint, hop.tried, split.serving, split.canary
        routes = [
            each for each in (old, new) if self._rules.has_targets(name, each, target_headers)
        ]
        if len(routes) < 2:
            only = routes[0] if routes else old
            hop.is_canary = only is not old
            return await self._call_route(name, only, pending, target_headers, tried)
        can_old_serve = partial(self._can_route_serve, name, old, target_headers)

        def can_new_serve() -> bool:
            return split.percent > 0 and self._can_route_serve(name, new, target_headers)

        percent = split.percent if can_new_serve() else 0
        stands_in = percent > 0 and not can_old_serve()
        is_new = hop.is_canary = stands_in or random.random() * 100 < percent
        first, second = (new, old) if is_new else (old, new)
        can_second_serve = can_old_serve if is_new else can_new_serve
        earlier_answers = pending.answers
        try:
            with _alternative(pending, can_second_serve):
                answer = self._call_route(name, first, pending, target_headers, tried)
                if split.trial and not stands_in:
                    count = self._models.tallies.counted
                    answer = count(answer, split.trial, percent, is_new, ModelGone)
                return await answer
        except ModelGone:
            if pending.answers > earlier_answers or not can_second_serve():
                raise
        tried.clear()
        hop.is_canary = not is_new
        return await self._call_route(name, second, pending, target_headers, tried)

    async def _call_route(
        self,
        name: str,
        route: Endpoint,
        pending: PendingRequest,
        target_headers: Headers,
        tried: list[str],
    ) -> Response:
        """Adds each variant that gets the request to `tried`."""
        variant, reference, target_headers = self._rules.choose(name, route, target_headers)
        if route.variants and not variant:
            return await self._call_by_weight(name, route, pending, target_headers, tried)
        if not reference:
            return await self._run_pipeline(name, route, pending, target_headers)
        if variant:
            tried.append(variant)
        response = await self._call(name, reference, pending, target_headers)
        if not variant and reference in self.endpoints:
            tried.append(dict(response.headers).get(targets.INVOKED_VARIANT, DEFAULT_VARIANT))
        return response

    async def _call_by_weight(
        self,
        name: str,
        route: Endpoint,
        pending: PendingRequest,
        target_headers: Headers,
        tried: list[str],
    ) -> Response:
        """Choose a variant by weight, among those that can serve if any can. Add it to `tried`."""
        earlier_answers, variants = pending.answers, route.variants
        untried = [key for key, each in variants.items() if each.weight]

        def able() -> list[str]:
            return [
                key for key in untried if self._can_serve(name, variants[key].model, target_headers)
            ]

        with _alternative(pending, lambda: bool(able())):
            while True:
                candidates = able() or untried
                weights = [variants[key].weight for key in candidates]
                tried.append(chosen := random.choices(candidates, weights)[0])
                untried.remove(chosen)
                try:
                    return await self._call(name, variants[chosen].model, pending, target_headers)
                except ModelGone:
                    if pending.answers > earlier_answers or not untried:
                        raise

    def _can_serve(self, owner: str, reference: str, target_headers: Headers) -> bool:
        if is_model(reference, owner, self.endpoints):
            return self._models.can_serve(reference)
        endpoint = self.endpoints[reference]
        has_share = isinstance(endpoint, Split) and endpoint.percent > 0
        routes = routes_of(endpoint)[: 1 + has_share]
        return any(self._can_route_serve(reference, each, target_headers) for each in routes)

    def _can_route_serve(self, name: str, route: Endpoint, target_headers: Headers) -> bool:
        try:
            _, reference, left = self._rules.choose(name, route, target_headers)
        except BadRequest:
            # An unknown target is the caller's mistake, which gets its own error later.
            return True
        members = [reference] if reference else route.pipeline or weighted_members(route)
        needed = all if route.pipeline else any
        return needed(self._can_serve(name, each, left) for each in members)

    async def _run_pipeline(
        self, name: str, endpoint: Endpoint, pending: PendingRequest, target_headers: Headers
    ) -> Response:
        request = pending.request
        if request.path or request.method != "POST":
            raise NotFound(f"{name} is a pipeline, which takes only a POST of its input.")
        self._rules.require_honoured(name, endpoint.pipeline, target_headers)
        limit_s = endpoint.timeout_s or self._longest_timeout_s(name)
        max_mb = self.max_body_mb(name)

        def call_stage(stage: str) -> Awaitable[Response]:
            return self._call(
                name, stage, pending, self._rules.headers_for(name, stage, target_headers)
            )

        return await pipeline.run(endpoint.pipeline, pending, call_stage, max_mb, limit_s)

    def _longest_timeout_s(self, name: str) -> float:
        return max(self.model_info(each).timeout_s for each in self.models_of(name))

    def model_info(self, model: str) -> ModelInfo:
        return _model_info(self._models, model)

    def missing_model(self, owner: str, model: str) -> str:
        """Build the error for a missing model.

        It suggests no other model, since the caller's key might not be allowed to see that one.
        """
        return (
            f"The endpoint {owner} names the model {model!r}, which does not exist. "
            "GET /models lists those that do."
        )


def _model_info(models: ModelRegistry, name: str) -> ModelInfo:
    state = models.states.get(name)
    return state.info if state else _UNKNOWN_MODEL


def _is_multi_model(models: ModelRegistry, name: str) -> bool:
    return bool(_model_info(models, name).multi_model)


@contextmanager
def _alternative(pending: PendingRequest, can_serve: Callable[[], bool]) -> Iterator[None]:
    """Tells the models' clients that a request need not wait for a replica, if `can_serve`."""
    earlier_answers, outer = pending.answers, pending.has_alternative
    pending.has_alternative = lambda: (
        pending.answers == earlier_answers and (can_serve() or outer())
    )
    try:
        yield
    finally:
        pending.has_alternative = outer
