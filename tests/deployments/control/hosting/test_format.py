import json
from pathlib import Path

from support import hosting, write


def test_a_store_of_version_1_opens_and_its_changes_are_carried_on(tmp_path):
    """Later releases must go on reading these files."""
    files = json.loads(Path(__file__).with_name("store_version_1.json").read_text())
    write(tmp_path, {name: json.dumps(document) for name, document in files.items()})
    with hosting.simulated(tmp_path) as aws:
        client, scaling = aws.client, aws.client_of("application-autoscaling")
        aws.world.settle()
        assert aws.world.ledger.error is None
        # The restart has ended the update that was under way.
        assert aws.state("e") == ("InService", "old") and "FailureReason" in aws.describe("e")
        assert aws.world.record("e").serving.entry["args"]["replicas"]["max"] == 2
        model = client.describe_model(ModelName="old")
        assert model["PrimaryContainer"]["Environment"] == {"TOKEN": "abc"}
        assert client.list_tags(ResourceArn=model["ModelArn"])["Tags"][0]["Key"] == "team"
        assert client.describe_endpoint_config(EndpointConfigName="new")["ProductionVariants"]
        component = client.describe_inference_component(InferenceComponentName="part")
        assert (component["InferenceComponentStatus"], aws.world.answering("c.part")) == (
            "InService",
            "old",
        )
        assert (
            client.describe_transform_job(TransformJobName="job")["TransformJobStatus"] == "Stopped"
        )
        assert scaling.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"]
