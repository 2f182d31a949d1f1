"""Translates the `replicas` setting into Serve's options."""

import time
from collections.abc import Callable
from typing import Any

from ray.serve.config import AutoscalingContext

from ...configs import Autoscaling

REQUESTS_METRIC = "requests"

Policy = Callable[[AutoscalingContext], tuple[float, dict[str, Any]]]


class Demand:
    """Measures one replica's load in the unit of `target`: concurrent requests, or per minute."""

    def __init__(
        self, replicas: int | Autoscaling, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._is_rate = isinstance(replicas, Autoscaling) and replicas.metric == "per_minute"
        self._clock, self._sampled_at, self._admitted = clock, clock(), 0

    def sample(self, admitted: int, unanswered: float) -> float:
        """Return the current load. `admitted` counts all requests since the replica started."""
        now, new = self._clock(), admitted - self._admitted
        seconds, self._sampled_at, self._admitted = now - self._sampled_at, now, admitted
        value = 60 * new / max(seconds, 0.01) if self._is_rate else unanswered
        # A quick request can fall between two samples, and a slow one can span several. Either must
        # still keep the model from scaling to zero.
        return value or (0.01 if new or unanswered else 0)


def options(
    replicas: int | Autoscaling, policy: Policy | None = None, running: int = 0
) -> dict[str, Any]:
    """`running` is the current number of replicas, which Serve would not keep during an update."""
    if isinstance(replicas, int):
        return {"num_replicas": replicas}
    config: dict[str, Any] = {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        # Even a model that scales to zero loads once at the start, so that errors show early.
        "initial_replicas": min(max(running or replicas.initial or 1, replicas.min), replicas.max),
        "target_ongoing_requests": replicas.target,
        "look_back_period_s": replicas.window_s,
        "metrics_interval_s": min(replicas.window_s / 3, 10),
        "upscale_delay_s": replicas.upscale_delay_s,
        "downscale_delay_s": replicas.downscale_delay_s,
    }
    if policy:
        config["policy"] = {"policy_function": policy}
    return {"autoscaling_config": config}


def by_real_requests(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Ray's autoscaling rule, extended to the requests on the channel, which Ray does not see."""
    if not context.current_num_replicas:
        return context.target_num_replicas, {}
    reported = (context.aggregated_metrics or {}).get(REQUESTS_METRIC, {})
    requests = max(context.total_num_requests, sum(reported.values()))
    return requests / context.config.get_target_ongoing_requests(), {}  # pyright: ignore[reportOptionalMemberAccess]
