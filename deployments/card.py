"""What the ingress must know of a model, even one with no replica."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..configs import Autoscaling, ModelArgs

MODEL_DEPLOYMENT = "model"


@dataclass(frozen=True)
class Card:
    """Travels as the deployment's `user_config`, which Serve's status includes."""

    source: str
    contract: str | None
    timeout_s: float
    load_timeout_s: float
    max_queue: int
    max_body_mb: float
    gpus: float
    scales_to_zero: bool

    @classmethod
    def of(cls, args: ModelArgs, contract: str | None = None) -> "Card":
        return cls(
            args.source,
            contract,
            args.timeout_s,
            args.load_timeout_s,
            args.max_queue,
            args.max_body_mb,
            args.gpus_per_replica,
            isinstance(args.replicas, Autoscaling) and args.replicas.min == 0,
        )

    @classmethod
    def from_user_config(cls, config: Any) -> "Card | None":
        if not isinstance(config, Mapping) or "rehost" not in config:
            return None
        return cls(**{field.name: config["rehost"][field.name] for field in fields(cls)})

    def as_user_config(self) -> dict[str, Any]:
        return {"rehost": asdict(self)}
