"""The models that a transform's records pass through, in a pipeline's order."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ....configs import ModelArgs
from ....configs.transform import Transform
from ....handlers.planning.detection import registry
from ....handlers.planning.plan import Plan


def with_variables(args: Mapping[str, Any], of_job: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's `args`, with the batch transform variables and the job's own added."""
    usual = dict(registry.conventions().transform_variables)
    return {**args, "env": {**(args.get("env") or {}), **usual, **of_job}}


def digest(plans: Sequence[Plan], settings: Transform, *more: str) -> str:
    """Hash everything that determines an output, except the input."""
    job = settings.model_dump(exclude={"timeout", "max_retries", "input", "data_type", "output"})
    stages = [(plan.version, ModelArgs.parse(plan.given)) for plan in plans]
    models = [
        (version, args.model_dump(exclude={"log_requests"}), args.variables())
        for version, args in stages
    ]
    # A variable may be a secret, and a slow hash keeps the record's readers from guessing it.
    described = json.dumps([job, models, *more], sort_keys=True).encode()
    return hashlib.scrypt(described, salt=b"rehost transform", n=2**14, r=8, p=1, dklen=16).hex()
