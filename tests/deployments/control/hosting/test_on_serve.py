"""The hosting API with boto3 and its waiters, real models and a real Serve."""

import io
import json
import tarfile

import pytest
from botocore.exceptions import WaiterError
from support import eventually
from support.cluster import PUPPET, shared
from support.hosting import Account
from support.sagemaker import variant
from support.traffic import sustained

pytestmark = pytest.mark.ray

QUICKLY = {"Delay": 0.25, "MaxAttempts": 800}
CANARY = {
    "Type": "CANARY",
    "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": 50},
    "WaitIntervalInSeconds": 3,
}
IN_STEPS = {"BlueGreenUpdatePolicy": {"TrafficRoutingConfiguration": CANARY}}


class Real(Account):
    def __init__(self, cluster):
        super().__init__(f"http://127.0.0.1:{cluster.port}")
        self.runtime = self.client_of("sagemaker-runtime")

    def puppet(self, name, **env):
        return self.model(name, "team/puppet.tar.gz", image=None, env={"VERSION": name, **env})

    def wait(self, name, waiter="endpoint_in_service"):
        self.client.get_waiter(waiter).wait(EndpointName=name, WaiterConfig=QUICKLY)

    def answer(self, name, **more):
        reply = self.runtime.invoke_endpoint(
            EndpointName=name, Body='{"ask": "VERSION"}', ContentType="application/json", **more
        )
        return reply["InvokedProductionVariant"], json.load(reply["Body"])

    def answers_until_in_service(self, name):
        """Each answer that differs from the one before it."""
        seen = [self.answer(name)]

        def has_ended():
            seen.extend(each for each in [self.answer(name)] if each != seen[-1])
            return self.state(name)[0] == "InService"

        eventually(has_ended, 240)
        return seen

    def delete(self, name):
        self.client.delete_endpoint(EndpointName=name)
        self.wait(name, "endpoint_deleted")


@pytest.fixture
def archive(s3):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.add(PUPPET, ".")
    s3.put_object(Bucket="models", Key="team/puppet.tar.gz", Body=packed.getvalue())


@pytest.fixture
def real(archive, cluster):
    return Real(cluster)


def test_an_endpoint_is_created_updated_in_steps_and_deleted(real, cluster):
    real.create("hosted", real.config("first", variant(real.puppet("first-version"))))
    real.wait("hosted")
    assert real.answer("hosted") == ("AllTraffic", "first-version")
    with sustained(cluster, "hosted", callers=1) as statuses:
        second = real.config("second", variant(real.puppet("second-version")))
        real.update("hosted", second, DeploymentConfig=IN_STEPS)
        seen = real.answers_until_in_service("hosted")
    assert statuses.keys() == {200} and len(seen) > 2  # For a while both answered.
    assert (real.state("hosted")[1], real.answer("hosted")[1]) == ("second", "second-version")
    history = cluster.get("/control/names/hosted").json["revisions"]
    assert [each["via"] for each in history] == ["CreateEndpoint", "UpdateEndpoint"]
    real.delete("hosted")
    assert cluster.get("/models/hosted").status == 404
    assert "second-version" not in cluster.process.log


@pytest.mark.long
def test_no_request_fails_through_failed_updates_new_fleets_and_scaling(real, cluster):
    real.create("fleet", real.config("lone", variant(real.puppet("lone"))))
    real.wait("fleet")
    broken = variant(real.puppet("broken", FAIL_LOAD="no_weights_here"), "B")
    with sustained(cluster, "fleet", callers=2) as statuses:
        real.update("fleet", real.config("half", variant("lone", "A"), broken))
        real.wait("fleet")
        assert "no weights here" in real.describe("fleet")["FailureReason"]
        assert real.state("fleet") == ("InService", "lone")
        pair = [variant(real.puppet(name), name.upper()) for name in "ab"]
        real.update("fleet", real.config("pair", *pair), DeploymentConfig=IN_STEPS)
        seen = real.answers_until_in_service("fleet")
        assert set(seen) == {("AllTraffic", "lone"), ("A", "a"), ("B", "b")}
        wanted = [{"VariantName": "A", "DesiredWeight": 0}]
        real.client.update_endpoint_weights_and_capacities(
            EndpointName="fleet", DesiredWeightsAndCapacities=wanted
        )
        real.wait("fleet")
        assert {real.answer("fleet") for _ in range(20)} == {("B", "b")}
        assert real.answer("fleet", TargetVariant="A") == ("A", "a")
        scaling = real.client_of("application-autoscaling")
        target = {
            "ServiceNamespace": "sagemaker",
            "ResourceId": "endpoint/fleet/variant/B",
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        }
        scaling.register_scalable_target(**target, MinCapacity=1, MaxCapacity=2)
        metric = {"PredefinedMetricType": "SageMakerVariantInvocationsPerInstance"}
        scaling.put_scaling_policy(
            **target,
            PolicyName="rate",
            PolicyType="TargetTrackingScaling",
            TargetTrackingScalingPolicyConfiguration={
                "TargetValue": 100,  # Far more than two requests at once would stay under it.
                "PredefinedMetricSpecification": metric,
                "ScaleOutCooldown": 1,
            },
        )
        eventually(
            lambda: real.describe("fleet")["ProductionVariants"][1]["CurrentInstanceCount"] == 2,
            240,
        )
    assert statuses.keys() == {200}
    real.delete("fleet")
    eventually(lambda: "fleet" not in cluster.get("/control/names").text)


@pytest.mark.long
def test_a_failed_create_fails_the_waiter_and_components_answer_by_name(real):
    real.create("bad", real.config("bad", variant(real.puppet("bad", FAIL_LOAD="no_weights_here"))))
    with pytest.raises(WaiterError) as raised:
        real.wait("bad")
    assert "no weights here" in raised.value.last_response["FailureReason"]
    real.delete("bad")
    real.create("shared", real.config("machines", {"VariantName": "AllTraffic"}))
    for name in ("left", "right"):
        real.client.create_inference_component(
            InferenceComponentName=name,
            EndpointName="shared",
            Specification={"ModelName": real.puppet(name)},
        )

    def statuses():
        listed = real.client.list_inference_components()["InferenceComponents"]
        return [each["InferenceComponentStatus"] for each in listed]

    eventually(lambda: statuses() == ["InService"] * 2, 240, statuses)
    for name in ("left", "right"):
        assert real.answer("shared", InferenceComponentName=name)[1] == name
        real.client.delete_inference_component(InferenceComponentName=name)
    eventually(lambda: not statuses(), 120, statuses)
    real.delete("shared")


@pytest.mark.long
def test_an_endpoint_comes_back_after_a_restart_without_its_config_and_model(archive, tmp_path):
    with shared(tmp_path) as cluster:
        real = Real(cluster)
        real.create("kept", real.config("kept", variant(real.puppet("kept"), "blue")))
        real.wait("kept")
        real.client.delete_endpoint_config(EndpointConfigName="kept")
        real.client.delete_model(ModelName="kept")
    with shared(tmp_path) as cluster:
        real = Real(cluster)
        assert (real.state("kept"), real.answer("kept")) == (
            ("InService", "kept"),
            ("blue", "kept"),
        )
        assert "kept" in cluster.rehost("status").stdout
