"""What a model's builder and replicas ask of control.

Serve builds every entry of its config at each start and each `serve deploy`, even one that a later
deploy has replaced. Only control knows that, so a replica asks before it loads. It asks again
afterwards, since its release may have been cancelled meanwhile.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from . import ray_private, serve_config
from .model_info import Origin

log = logging.getLogger("rehost")

_ANSWER_S, _PAUSE_S, _LONGEST_PAUSE_S, _QUIET_S = 10, 0.2, 10, 60


@dataclass(frozen=True)
class Admission:
    is_wanted: bool = True
    workers: int | None = None  # in the place of the model's own setting
    revision: int | None = None


async def wait(name: str, origin: Origin) -> Admission:
    """Never returns to a replica that is not wanted, which control will have replaced."""
    began, has_warned = time.monotonic(), False
    while ingress := await _ingress_over(name, origin):
        found = await _ask(ingress, "admit", name, origin)
        if found and found.is_wanted:
            return found
        if not found and origin.revision_id:  # A deployed model recovers also without control.
            break
        if (waited := time.monotonic() - began) > _QUIET_S and not has_warned:
            has_warned = True
            log.warning("This model loads once %r has started, and can read its store.", ingress)
        await asyncio.sleep(min(max(_PAUSE_S, waited / 20), _LONGEST_PAUSE_S))
    return Admission()


def are_overridden(ingress: str, names: list[str]) -> bool:
    return bool(asyncio.run(_ask(ingress, "overrides", names)))


async def _ingress_over(name: str, origin: Origin) -> str | None:
    config = await asyncio.to_thread(ray_private.applied_config)
    is_managed = origin.revision_id or name in serve_config.models(config)
    return serve_config.ingress(config) if is_managed else None


async def _ask(ingress: str, method: str, *arguments: Any) -> Any:
    """None if control does not answer."""
    handle = ray_private.handle(ingress, serve_config.CONTROL_DEPLOYMENT)
    reply = getattr(handle, method).remote(*arguments)
    try:
        async with asyncio.timeout(_ANSWER_S):
            return await reply
    except Exception:
        reply.cancel()
        return None
