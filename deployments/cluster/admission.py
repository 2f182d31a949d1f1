"""Lets a model's builder and replicas ask control whether the model should be loaded.

Serve builds every entry of its config at each start and each `serve deploy`, even an entry that a
later deploy has replaced. Only control knows that, so a replica asks before it loads. It asks again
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

_ANSWER_S, _PAUSE_S, _LONGEST_PAUSE_S, _WARN_AFTER_S = 10, 0.2, 10, 60


@dataclass(frozen=True)
class Admission:
    is_wanted: bool = True
    workers: int | None = None  # overrides the model's `workers` setting
    revision: int | None = None


async def wait(name: str, origin: Origin) -> Admission:
    """Wait until control admits this replica.

    For an unwanted replica this never returns, and control replaces the replica.
    """
    began, has_warned = time.monotonic(), False
    while ingress := await _managing_ingress(name, origin):
        found = await _ask(ingress, "admit", name, origin)
        if found and found.is_wanted:
            return found
        # A model that control deployed must be able to recover while control is down.
        if not found and origin.revision_id:
            break
        if (waited := time.monotonic() - began) > _WARN_AFTER_S and not has_warned:
            has_warned = True
            log.warning("This model loads once %r has started, and can read its store.", ingress)
        await asyncio.sleep(min(max(_PAUSE_S, waited / 20), _LONGEST_PAUSE_S))
    return Admission()


def are_overridden(ingress: str, names: list[str]) -> bool:
    return bool(asyncio.run(_ask(ingress, "overrides", names)))


async def _managing_ingress(name: str, origin: Origin) -> str | None:
    config = await asyncio.to_thread(ray_private.applied_config)
    is_managed = origin.revision_id or name in serve_config.models(config)
    return serve_config.ingress(config) if is_managed else None


async def _ask(ingress: str, method: str, *arguments: Any) -> Any:
    """Call a method of control. Return None if control does not answer."""
    handle = ray_private.handle(ingress, serve_config.CONTROL_DEPLOYMENT)
    reply = getattr(handle, method).remote(*arguments)
    try:
        async with asyncio.timeout(_ANSWER_S):
            return await reply
    except Exception:
        reply.cancel()
        return None
