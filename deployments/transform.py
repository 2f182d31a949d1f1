"""What SageMaker's batch transform asks a container before it sends work."""

from collections.abc import Mapping
from typing import Any

from . import web

# Batch transform uses this when nothing else is said, and allows 100 MB across all its calls.
_USUAL_PAYLOAD_MB = 6


def parameters(description: Mapping[str, Any], replicas: int, max_body_mb: float) -> web.Answer:
    usual = {
        "MaxConcurrentTransforms": min(max(replicas, 1), 100 // _USUAL_PAYLOAD_MB),
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": max(min(int(max_body_mb), _USUAL_PAYLOAD_MB), 1),
    }
    return web.json_answer(description.get("executionParameters") or usual)
