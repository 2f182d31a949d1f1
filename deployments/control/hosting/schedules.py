"""Reads a `DeploymentConfig` as the steps of a canary."""

import math

from ....configs.sagemaker import Described
from ....configs.sagemaker.fields import Fields
from ...requests.hosting_call import AwsError
from ..records import Step

_SIZE = "Type Value"
FIELDS = Fields(
    {
        "DeploymentConfig": "BlueGreenUpdatePolicy RollingUpdatePolicy AutoRollbackConfiguration",
        "BlueGreenUpdatePolicy": """TrafficRoutingConfiguration TerminationWaitInSeconds
            MaximumExecutionTimeoutInSeconds""",
        "TrafficRoutingConfiguration": "Type WaitIntervalInSeconds CanarySize LinearStepSize",
        "RollingUpdatePolicy": """MaximumBatchSize WaitIntervalInSeconds
            MaximumExecutionTimeoutInSeconds""",
        **dict.fromkeys(["CanarySize", "LinearStepSize", "MaximumBatchSize"], _SIZE),
    },
    # The old models keep all their replicas until the end, so a rollback has nothing to start.
    echoed="RollbackMaximumBatchSize",
    refused={
        "Alarms": "CloudWatch's alarms cannot be read here, so remove AutoRollbackConfiguration. "
        "An update with steps rolls back by itself if it fails clearly more often than the old "
        "fleet."
    },
)


def steps(deployment: Described | None, config: Described) -> list[Step]:
    """Return the canary's steps. With none, all traffic moves as soon as the new models load."""
    instances = sum(each.get("InitialInstanceCount", 1) for each in config["ProductionVariants"])
    policy = _policy(deployment)
    routing = policy.get("TrafficRoutingConfiguration", policy)
    kind = routing.get("Type", "ROLLING") if policy else "ALL_AT_ONCE"
    shares: list[float] = []
    if kind == "CANARY":
        shares = [_percent(routing, "CanarySize", instances, 1)]
    elif kind != "ALL_AT_ONCE":
        key, least = ("LinearStepSize", 10) if kind == "LINEAR" else ("MaximumBatchSize", 5)
        size = _percent(routing, key, instances, least)
        shares = [size * number for number in range(1, math.ceil(round(100 / size, 6)))]
    wait_s = routing.get("WaitIntervalInSeconds", 0)
    last = Step(percent=100, wait_s=wait_s + policy.get("TerminationWaitInSeconds", 0))
    found = [Step(percent=each, wait_s=wait_s) for each in shares if each < 100]
    return [*found, last] if found or last.wait_s else []


def limit_s(deployment: Described | None) -> int | None:
    return _policy(deployment).get("MaximumExecutionTimeoutInSeconds")


def _policy(deployment: Described | None) -> Described:
    given = [each for key, each in (deployment or {}).items() if key.endswith("UpdatePolicy")]
    if len(given) > 1:
        raise AwsError("Give either a BlueGreenUpdatePolicy or a RollingUpdatePolicy.")
    return given[0] if given else {}


def _percent(routing: Described, key: str, instances: int, least: int) -> float:
    if not (size := routing.get(key)):
        raise AwsError(f"That type of update needs a {key}.")
    if size["Type"] == "INSTANCE_COUNT":
        return min(max(100 * size["Value"] / max(instances, 1), least), 100)
    if not least <= size["Value"] <= 50:
        raise AwsError(f"{key} must be from {least} to 50 percent.")
    return size["Value"]
