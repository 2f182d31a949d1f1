import pytest
from rehost.configs import Autoscaling
from rehost.deployments.cluster.autoscaling import Demand
from support.hosting import refused
from support.sagemaker import variant

TARGET = {
    "ServiceNamespace": "sagemaker",
    "ResourceId": "endpoint/e/variant/AllTraffic",
    "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
}
TRACKING = {
    "TargetValue": 600.0,
    "PredefinedMetricSpecification": {
        "PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"
    },
    "ScaleInCooldown": 120,
    "ScaleOutCooldown": 0,
}
POLICY = TARGET | {
    "PolicyName": "rate",
    "PolicyType": "TargetTrackingScaling",
    "TargetTrackingScalingPolicyConfiguration": TRACKING,
}
SCALED = {"min": 1, "max": 4, "target": 600, "metric": "per_minute", "downscale_delay_s": 120}


@pytest.fixture
def scaling(aws):
    aws.create("e", aws.config("one"))
    aws.world.settle()
    return aws.client_of("application-autoscaling")


def replicas(aws):
    aws.world.settle()
    return aws.world.record("e").serving.entry["args"].get("replicas", 1)


def targets(scaling):
    return scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]


def test_a_target_and_its_policy_set_the_replicas_through_an_update(aws, scaling):
    scaling.register_scalable_target(**TARGET, MinCapacity=1, MaxCapacity=2, Tags={"a": "b"})
    aws.world.step()
    assert aws.world.record("e").loading and aws.state("e") == ("InService", "one")
    arn = scaling.register_scalable_target(**TARGET, MaxCapacity=4)["ScalableTargetARN"]
    scaling.put_scaling_policy(**POLICY)
    assert replicas(aws) == SCALED and aws.state("e") == ("InService", "one")
    (found,) = targets(scaling)
    assert (TARGET | {"MinCapacity": 1, "MaxCapacity": 4}).items() <= found.items()
    assert scaling.list_tags_for_resource(ResourceARN=arn)["Tags"] == {"a": "b"}
    (found,) = scaling.describe_scaling_policies(**TARGET)["ScalingPolicies"]
    assert POLICY.items() <= found.items()
    with refused("must be deregistered"):
        aws.update("e", aws.config("renamed", variant("one", "blue")))
    with refused("scales by itself"):
        wanted = [{"VariantName": "AllTraffic", "DesiredInstanceCount": 3}]
        aws.client.update_endpoint_weights_and_capacities(
            EndpointName="e", DesiredWeightsAndCapacities=wanted
        )
    aws.update("e", aws.config("two"))
    assert replicas(aws) == SCALED and aws.world.answering("e") == "two"
    aws.world.ask("rollback", "e", to=1)
    assert replicas(aws) == SCALED and aws.world.answering("e") == "one"
    scaling.delete_scaling_policy(**TARGET, PolicyName="rate")
    assert replicas(aws) == {"min": 1, "max": 4}
    scaling.deregister_scalable_target(**TARGET)
    assert targets(scaling) == [] and replicas(aws) == 1
    assert ("scalable-target", TARGET["ResourceId"]) not in aws.world.ledger.resources


def test_an_update_or_a_delete_does_not_wait_for_scaling(aws, scaling):
    scaling.register_scalable_target(**TARGET, MinCapacity=2, MaxCapacity=3)
    aws.world.step()
    aws.update("e", aws.config("broken"))
    assert replicas(aws) == {"min": 2, "max": 3}
    assert "broken cannot load" in aws.describe("e")["FailureReason"]
    scaling.put_scaling_policy(**POLICY)
    aws.world.step()
    aws.client.delete_endpoint(EndpointName="e")
    assert targets(scaling) == []
    with refused("No scalable target", "ObjectNotFoundException"):
        scaling.deregister_scalable_target(**TARGET)


def test_a_model_that_two_endpoints_share_takes_one_target(aws, scaling):
    aws.world.deploy({"alias": {"model": "e"}})
    aws.world.settle()
    bounds = {"MinCapacity": 1, "MaxCapacity": 2}
    scaling.register_scalable_target(**TARGET, **bounds)
    with refused("already scales e"):
        other = {"ResourceId": "endpoint/alias/variant/AllTraffic"}
        scaling.register_scalable_target(**TARGET | other, **bounds)


def test_other_ways_to_scale_are_refused_by_name(scaling):
    with refused('variant "B"'):
        scaling.register_scalable_target(**TARGET | {"ResourceId": "endpoint/e/variant/B"})
    with refused("MaxCapacity"):
        scaling.register_scalable_target(**TARGET, MinCapacity=3, MaxCapacity=2)
    with refused("ServiceNamespace"):
        scaling.register_scalable_target(**TARGET | {"ServiceNamespace": "ecs"})
    scaling.register_scalable_target(**TARGET, MinCapacity=1, MaxCapacity=2)
    with refused("StepScalingPolicyConfiguration"):
        scaling.put_scaling_policy(**POLICY, StepScalingPolicyConfiguration={"Cooldown": 5})
    custom = {"TargetValue": 5, "CustomizedMetricSpecification": {"MetricName": "CPUUtilization"}}
    with refused("CustomizedMetricSpecification"):
        scaling.put_scaling_policy(**POLICY | {"TargetTrackingScalingPolicyConfiguration": custom})


@pytest.mark.parametrize(
    ("metric", "samples"), [("per_minute", [300, 0.01, 0]), ("concurrent", [0.01, 2, 0])]
)
def test_a_replica_reports_its_requests_in_the_unit_of_its_target(metric, samples):
    demand = Demand(Autoscaling(max=2, metric=metric), iter([0, 10, 20, 30]).__next__)
    assert [demand.sample(50, 0), demand.sample(50, 2), demand.sample(50, 0)] == samples
