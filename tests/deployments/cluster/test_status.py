"""Serve's account of a model, in the shapes and words that Ray gives it, read into a state."""

import pytest
from rehost.configs import Autoscaling, ModelArgs
from rehost.deployments.cluster import resources, status
from rehost.deployments.cluster.model_info import ModelInfo

NODE_LOST = (
    "The deployment failed to start 3 times in a row. Error:\nray.exceptions.ActorDiedError: The "
    "actor died unexpectedly before finishing this task.\nThe actor died because its node has "
    "died. Node Id: 5c1e\n\tthe actor's node was terminated unexpectedly: health check failed"
)


def deployment(*replicas, needs=None, **more):
    """Each replica is its state and its node."""
    return {
        "replicas": [
            {"replica_id": str(number), "state": state, "node_id": node, "version": "v"}
            for number, (state, node) in enumerate(replicas)
        ],
        "deployment_config": {"user_config": ModelInfo.of(ModelArgs(source="m")).as_user_config()},
        "required_resources": needs or {},
        "target_version": "v",
        **more,
    }


def state(trigger, message, *replicas):
    found = deployment(*replicas, status="DEPLOY_FAILED", status_trigger=trigger, message=message)
    application = {"status": "DEPLOY_FAILED", "message": message, "deployments": {"model": found}}
    return status._state("m", application)


@pytest.mark.parametrize(
    ("needs", "free", "expected"),
    [
        ({"GPU": 1, "CPU": 0}, {"a": {"CPU": 4}}, "needs 1 GPU, and no node has over 0"),
        ({"GPU": 1}, {"a": {"GPU": 0.5}, "b": {"GPU": 0.5}}, "no node has over 0.5"),
        ({"GPU": 1, "CPU": 2}, {"a": {"GPU": 1}, "b": {"CPU": 2}}, "one node with 1 GPU and 2 CPU"),
        (resources.apart(2, 2)["resources"], {"a": {}}, "another node"),
        (resources.apart(2, 2)["resources"], {"a": {}, "b": {}}, None),
        ({"GPU": 1}, {"a": {"GPU": 1}}, None),
    ],
)
def test_what_the_cluster_lacks_is_named(needs, free, expected):
    found = status.lacking(deployment(("RUNNING", "a"), ("STARTING", None), needs=needs), free)
    assert expected in found if expected else found is None


def test_a_model_whose_node_is_lost_is_loading_and_not_blamed():
    for found in (
        state("REPLICA_STARTUP_FAILED", NODE_LOST, ("STARTING", "a")),
        state("REPLICA_STARTUP_FAILED", "ActorUnavailableError: Socket closed", ("STARTING", "a")),
        state("HEALTH_CHECK_FAILED", "A replica's health check failed."),
    ):
        assert (found.status, found.error) == ("loading", None)


def test_what_serve_has_given_up_is_failed_with_its_cause():
    assert "its node may have died" in state("REPLICA_STARTUP_FAILED", NODE_LOST).error
    crashed = state("REPLICA_STARTUP_FAILED", "ActorDiedError", ("STARTING", "a"))
    assert (crashed.status, "model's process died" in crashed.error) == ("failed", True)
    assert (
        state("HEALTH_CHECK_FAILED", "The update is stopped", ("STOPPING", "a")).status == "failed"
    )


def test_one_machine_has_no_rule_and_each_version_has_its_own():
    assert resources.apart(2, nodes=1) == resources.apart(1, nodes=2) == {}
    first, second = (resources.apart(Autoscaling(max=3), nodes=2)["resources"] for _ in range(2))
    assert (first.keys() & second.keys(), list(first.values())) == (set(), [0.5])
