"""What the ingress must know of a model, even one with no replica."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from ...configs import Autoscaling, LoadError, ModelArgs
from ...handlers.planning.plan import Plan

MODEL_DEPLOYMENT = "model"


@dataclass(frozen=True)
class Origin:
    """What an application was built from. It travels in the deployment's `user_config`."""

    revision_id: str | None = None  # if control built it
    args_digest: str | None = None  # if Serve built it from its config
    version: str | None = None


@dataclass(frozen=True)
class ModelInfo:
    """A model's limits and settings, as the ingress needs them.

    Each replica publishes its own as metadata. The deployment's `user_config` has a copy for a
    model with no replica, but that describes the latest version even if it failed to load.
    """

    source: str
    contract: str | None
    timeout_s: float
    load_timeout_s: float
    max_queue: int
    max_body_mb: float
    gpus: float
    scales_to_zero: bool
    multi_model: bool
    workers: int | str
    batch_size: int | None
    batch_wait_ms: float
    version: str | None = None
    registered_as: Sequence[str] = ()  # see `Recipe.registered_as`
    inference_names: Sequence[str] = ()  # see `Recipe.inference_names`

    @classmethod
    def of(cls, args: ModelArgs, plan: Plan | None = None) -> "ModelInfo":
        return cls(
            args.source,
            plan.contract if plan else args.contract,
            args.timeout_s,
            args.load_timeout_s,
            args.max_queue,
            args.max_body_mb,
            args.gpus_per_replica,
            isinstance(args.replicas, Autoscaling) and args.replicas.min == 0,
            bool(args.multi_model),
            args.workers,
            args.batch.max_size,
            args.batch.max_wait_ms,
            plan and plan.version,
            list(plan.recipe.registered_as) if plan else [],
            list(plan.recipe.inference_names) if plan else [],
        )

    @classmethod
    def from_user_config(cls, config: Any) -> "ModelInfo | None":
        if not isinstance(config, Mapping) or "rehost" not in config:
            return None
        # Another release of rehost may have written it, with more fields or fewer.
        usual = asdict(cls.of(ModelArgs(source="?")))
        return cls(**{name: config["rehost"].get(name, value) for name, value in usual.items()})

    def as_user_config(self) -> dict[str, Any]:
        return {"rehost": asdict(self)}


def salvaged(args: Mapping[str, Any]) -> ModelArgs:
    """Parse `args`, dropping any settings that are invalid."""
    with suppress(LoadError):
        return ModelArgs.parse(args)
    kept = ModelArgs(source=str(args.get("source") or "?"))
    for key, value in args.items():
        with suppress(LoadError):
            kept = ModelArgs.parse({**kept.model_dump(exclude_unset=True), key: value})
    return kept
