"""Decides where a request's target headers lead, and refuses those that nothing would act on."""

from collections.abc import Callable, Mapping

from ....configs.endpoint import DEFAULT_VARIANT, Endpoint, is_model
from ....configs.errors import suggest
from ....handlers.errors import BadRequest
from ...control.split import routes_of
from ...requests import targets

Headers = dict[str, str]


class TargetRules:
    """Interprets target headers for one version of the routing table.

    `target_headers` are the request's headers, such as TargetVariant, that no endpoint on its way
    has acted on yet.
    """

    def __init__(
        self, endpoints: Mapping[str, Endpoint], is_multi_model: Callable[[str], bool]
    ) -> None:
        self._endpoints, self._is_multi_model = endpoints, is_multi_model

    def choose(
        self, name: str, route: Endpoint, target_headers: Headers
    ) -> tuple[str | None, str | None, Headers]:
        """Return the variant that the caller named, the member to call, and the unused headers.

        The member is a model or an endpoint. It is None for a pipeline, or if weights must choose.
        """
        left = dict(target_headers)
        if (variants := route.variants) and (chosen := left.pop(targets.VARIANT, "")):
            if chosen not in variants:
                raise targets.unknown(targets.VARIANT, chosen, name, suggest(chosen, variants))
            return chosen, variants[chosen].model, left
        if named := route.targets:
            header = targets.COMPONENT if targets.COMPONENT in left else targets.CONTAINER
            if not (chosen := left.pop(header, "")):
                raise BadRequest(
                    f"{name} needs an InferenceComponentName or a TargetContainerHostname. "
                    f"{suggest('', named)}"
                )
            if chosen not in named:
                raise targets.unknown(header, chosen, name, suggest(chosen, named))
            return None, named[chosen], left
        return None, route.model, left

    def has_targets(self, name: str, route: Endpoint, target_headers: Headers) -> bool:
        """Whether the route has every target that the request names, and needs no other."""
        try:
            _, reference, left = self.choose(name, route, target_headers)
            members = [reference] if reference else route.pipeline or weighted_members(route)
            for each in members:
                self.require_honoured(name, route.pipeline or [each], left)
        except BadRequest:
            return False
        for member in (each for each in members if not is_model(each, name, self._endpoints)):
            own = self.headers_for(name, member, left) if route.pipeline else left
            if not any(
                self.has_targets(member, r, own) for r in routes_of(self._endpoints[member])
            ):
                return False
        return True

    def require_honoured(self, owner: str, references: list[str], target_headers: Headers) -> None:
        """Refuses a target header that none of these models or endpoints would act on."""
        for header, value in target_headers.items():
            is_default = (header, value) == (targets.VARIANT, DEFAULT_VARIANT)
            if not (
                is_default
                or any(header in self.accepted_headers(owner, each) for each in references)
            ):
                raise targets.unknown(header, value, owner)

    def headers_for(self, owner: str, stage: str, target_headers: Headers) -> Headers:
        accepted = self.accepted_headers(owner, stage)
        return {key: value for key, value in target_headers.items() if key in accepted}

    def accepted_headers(self, owner: str, reference: str) -> set[str]:
        """The target headers that this model or endpoint can honour."""
        if is_model(reference, owner, self._endpoints):
            return {targets.MODEL} if self._is_multi_model(reference) else set()
        endpoint = self._endpoints[reference]
        routes = routes_of(endpoint)
        return set().union(
            {targets.VARIANT} if any(each.variants for each in routes) else (),
            {targets.COMPONENT, targets.CONTAINER} if any(each.targets for each in routes) else (),
            *(self.accepted_headers(reference, each) for each in endpoint.answering),
        )


def weighted_members(route: Endpoint) -> list[str]:
    return [each.model for each in route.variants.values() if each.weight]
