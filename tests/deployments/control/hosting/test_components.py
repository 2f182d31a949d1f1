import pytest
from rehost.configs.endpoint import models_of
from support.hosting import IMAGE, refused


def machines(aws, name, variant, **more):
    given = {"VariantName": variant, "InstanceType": "ml.m5.large", "InitialInstanceCount": 1}
    return aws.config(name, given, **more)


def create(aws, name, endpoint="e", **specification):
    needs = {"MinMemoryRequiredInMb": 512, "NumberOfCpuCoresRequired": 0.5}
    aws.client.create_inference_component(
        InferenceComponentName=name,
        EndpointName=endpoint,
        Specification=specification | {"ComputeResourceRequirements": needs},
        RuntimeConfig={"CopyCount": 2},
    )


def statuses(aws):
    listed = aws.client.list_inference_components(EndpointNameEquals="e")["InferenceComponents"]
    return {each["InferenceComponentName"]: each["InferenceComponentStatus"] for each in listed}


@pytest.mark.parametrize("variant", ["AllTraffic", "blue"])
def test_components_come_and_go_while_the_others_serve(aws, variant):
    def routed():
        aws.world.settle()
        routes = aws.world.table.endpoints
        return sorted(map(aws.world.answering, models_of("e", routes))) if routes else []

    aws.create("e", machines(aws, "c", variant))
    assert aws.state("e") == ("InService", "c")
    create(aws, "a", ModelName=aws.model("first"))
    create(aws, "b", Container={"Image": IMAGE, "ArtifactUrl": "s3://models/second"})
    create(aws, "x", ModelName=aws.model("broken"))
    assert set(statuses(aws).values()) == {"Creating"}
    assert routed() == ["first", "second"]
    assert statuses(aws) == {"a": "InService", "b": "InService", "x": "Failed"}
    args = aws.world.record("e.b").serving.entry["args"]
    assert [args[key] for key in ("replicas", "cpus", "memory_mb", "image")] == [2, 0.5, 512, IMAGE]
    found = aws.client.describe_inference_component(InferenceComponentName="b")
    assert found["Specification"]["Container"]["DeployedImage"] == {"SpecifiedImage": IMAGE}
    assert (found["VariantName"], found["RuntimeConfig"]["DesiredCopyCount"]) == (variant, 2)
    failed = aws.client.describe_inference_component(InferenceComponentName="x")
    assert "broken cannot load" in failed["FailureReason"] and "FailureReason" not in found
    with refused("has inference components"):
        aws.client.delete_endpoint(EndpointName="e")
    capture = {"InitialSamplingPercentage": 5, "CaptureOptions": [{"CaptureMode": "Input"}]}
    capture["DestinationS3Uri"] = "s3://models/out"
    aws.update("e", machines(aws, "d", variant, DataCaptureConfig=capture))
    aws.client.delete_model(ModelName="first")
    aws.world.restart()
    assert routed() == ["first", "second"] and aws.state("e") == ("InService", "d")
    assert aws.world.table.endpoints["e"].capture.destination == "s3://models/out"
    for names, left in [("ax", ["second"]), ("b", [])]:
        for name in names:
            aws.client.delete_inference_component(InferenceComponentName=name)
        assert routed() == left
    assert (statuses(aws), aws.world.apps, aws.state("e")) == ({}, {}, ("InService", "d"))
    aws.client.delete_endpoint(EndpointName="e")
    aws.world.settle()
    assert not (aws.world.ledger.records or aws.client.list_endpoints()["Endpoints"])


def test_a_component_needs_an_endpoint_without_models(aws):
    aws.create("plain", aws.config("plain"))
    aws.create("e", machines(aws, "c", "AllTraffic"))
    aws.world.settle()
    with refused("serves models"):
        create(aws, "a", "plain", ModelName="plain")
    with refused("cannot change between"):
        aws.update("e", "plain")
    with refused("BaseInferenceComponentName"):
        create(aws, "a", BaseInferenceComponentName="base")
    with refused("allow_sources", "AccessDeniedException"):
        create(aws, "a", Container={"Image": IMAGE, "ArtifactUrl": "s3://others/a"})
    assert statuses(aws) == {}


def test_a_component_that_cannot_start_holds_up_no_other(aws):
    aws.create(name := "e" * 63, machines(aws, "c", "AllTraffic"))
    first, second, third = (f"{'c' * 60}{each}" for each in "123")
    create(aws, first, name, ModelName=aws.model("first"))
    create(aws, second, name, ModelName=aws.model("second"))
    aws.world.settle()
    targets = aws.world.table.endpoints[name].targets
    assert [aws.world.answering(targets[each]) for each in (first, second)] == ["first", "second"]
    aws.world.record(targets[first]).serving.entry["args"]["source"] = "s3://models/missing"
    aws.world.ledger.save()
    aws.world.restart()
    aws.world.settle()
    aws.client.delete_inference_component(InferenceComponentName=second)
    create(aws, third, name, ModelName="second")
    aws.world.settle()
    assert list(aws.world.table.endpoints[name].targets) == [first, third]
    aws.world.ask("remove", name)
    aws.world.settle()
    listed = aws.client.list_inference_components()["InferenceComponents"]
    assert [each["InferenceComponentStatus"] for each in listed] == ["Failed"] * 2
    assert not aws.world.apps
