"""What becomes of each field, and of a call that is malformed or not allowed."""

import json

import pytest
import urllib3
from rehost.configs.sagemaker import shapes
from rehost.deployments.control.hosting.service import GROUPS as OF_CONTROL
from rehost.deployments.protocols.hosting import logs
from rehost.deployments.requests.rights import Rights
from support.hosting import IMAGE, ROLE, refused
from support.sagemaker import variant
from support.simulated_serve import entry

GROUPS = [*OF_CONTROL, logs.OPERATIONS]
DENIED = "AccessDeniedException"
TEAM = Rights("team", frozenset({"deploy"}), ("churn*",))


def post(aws, operation, body):
    reply = urllib3.request("POST", aws.url, body=body, headers={"X-Amz-Target": operation})
    return reply.status, reply.json()


def stored(aws):
    return {path: path.read_bytes() for path in aws.world.folder.rglob("*.json")}


def unjudged(fields, holder, shape):
    while shape.type_name == "list":
        shape = shape.member
    for name, member in shape.members.items() if shape.type_name == "structure" else ():
        if not (fate := fields.fate(holder, name)):
            yield f"{holder}.{name}"
        elif fate == "honoured":
            yield from unjudged(fields, name, member)


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: next(iter(group.by_name)))
def test_each_field_is_honoured_or_echoed_or_refused_by_name(group):
    """A field that botocore gains is refused, and fails this test until it has been judged."""
    found = [
        name
        for operation in group.by_name
        for name in unjudged(group.fields, operation, shapes.input_shape(group.service, operation))
    ]
    assert found == []


@pytest.mark.parametrize("service", sorted({group.service for group in GROUPS}))
def test_each_of_the_services_patterns_can_be_read(service):
    def patterns(shape):
        yield from filter(None, [shape.metadata.get("pattern")])
        inner = [
            getattr(shape, name) for name in ("member", "key", "value") if hasattr(shape, name)
        ]
        for each in [*inner, *getattr(shape, "members", {}).values()]:
            yield from patterns(each)

    served = [name for group in GROUPS if group.service == service for name in group.by_name]
    found = {each for name in served for each in patterns(shapes.input_shape(service, name))}
    assert found and all(map(shapes.compiled, found))


def test_descriptions_echo_what_was_sent(aws):
    container = {
        "Image": IMAGE,
        "ModelDataUrl": "s3://models/a",
        "Environment": {"TOKEN": "hush-hush", "EMPTY": ""},
        "ImageConfig": {"RepositoryAccessMode": "Platform"},
    }
    model = {
        "ModelName": "a",
        "ExecutionRoleArn": ROLE,
        "VpcConfig": {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]},
    }
    arn = aws.client.create_model(**model, PrimaryContainer=container)["ModelArn"]
    assert arn == "arn:aws:sagemaker:eu-west-1:000000000000:model/a"
    lone = {"VariantName": "A", "ModelName": "a", "VolumeSizeInGB": 30}
    config = {"EndpointConfigName": "a", "KmsKeyId": "alias/disks"}
    aws.client.create_endpoint_config(**config, ProductionVariants=[lone])
    aws.world.restart()
    described = aws.client.describe_model(ModelName="a")
    assert model.items() <= described.items() and described["ModelArn"] == arn
    assert described["PrimaryContainer"] == container | {"Mode": "SingleModel"}
    described = aws.client.describe_endpoint_config(EndpointConfigName="a")
    assert config.items() <= described.items()
    assert described["ProductionVariants"] == [lone | {"InitialVariantWeight": 1}]
    # The store sets a variable's value apart, so that on S3 it is encrypted.
    document = json.loads((aws.world.folder / "sagemaker-models/a.json").read_text())
    assert "hush-hush" in str(document.pop("secrets")) and "hush-hush" not in str(document)


@pytest.mark.parametrize(
    ("operation", "body", "kind", "text"),
    [
        ("SageMaker.CreateModel", "{", "SerializationException", "JSON object"),
        ("SageMaker.CreateModel", "[]", "SerializationException", "JSON object"),
        ("SageMaker.CreateModel", b"\xff", "SerializationException", "JSON object"),
        ("SageMaker.CreateModel", '{"ModelName": "\\ud800"}', "SerializationException", "JSON"),
        ("SageMaker.CreateModel", "[" * 100_000, "SerializationException", "JSON object"),
        ("SageMaker.CreateTrainingJob", "{}", "UnknownOperationException", "CreateTrainingJob"),
        ("DynamoDB_20120810.Scan", "{}", "UnknownOperationException", "/models/NAME/invoke"),
        ("SageMaker.CreateModel", "{}", None, "'ModelName' failed to satisfy constraint"),
        ("SageMaker.CreateModel", '{"ModelName": "a_b"}', None, "regular expression pattern"),
        ("SageMaker.CreateModel", '{"ModelName": 5}', None, "of the type string"),
        ("SageMaker.CreateModel", '{"ModelName": "a"}', None, "PrimaryContainer or Containers"),
        ("SageMaker.CreateModel", '{"ModelName": "a", "Novelty": 1}', None, "'Novelty'"),
        ("SageMaker.ListModels", '{"MaxResults": 101}', None, "less than or equal to 100"),
        ("SageMaker.ListModels", '{"SortBy": "Size"}', None, "[Name, CreationTime]"),
        ("SageMaker.ListModels", '{"CreationTimeAfter": NaN}', None, "of the type timestamp"),
        ("SageMaker.ListModels", '{"NextToken": "x"}', None, "NextToken"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_call_gets_sagemakers_error_and_changes_nothing(
    aws, operation, body, kind, text
):
    status, error = post(aws, operation, body)
    assert (status, error["__type"]) == (400, kind or "ValidationException")
    assert text in error["message"] and not stored(aws)


def test_what_is_not_supported_is_refused_by_name(aws):
    aws.create("e", aws.config("good"))
    aws.world.settle()
    other, before = aws.config("other"), stored(aws)
    with refused("EnableNetworkIsolation"):
        aws.model("m", EnableNetworkIsolation=True)
    with refused("ModelPackageName"):
        aws.client.create_model(ModelName="m", PrimaryContainer={"ModelPackageName": "package"})
    with refused("Its image holds the model"):
        aws.client.create_model(ModelName="m", PrimaryContainer={"Image": IMAGE})
    with refused("ml.inf2.xlarge"):
        aws.config("c", variant("good", kind="ml.inf2.xlarge"))
    with refused("Give each variant a ModelName"):
        pools = [{"InstanceType": "ml.m5.large", "Priority": 1}]
        aws.config("c", variant("good"), {"VariantName": "B", "InstancePools": pools})
    with refused("NotificationConfig"):
        topic = {"SuccessTopic": "arn:aws:sns:eu-west-1:123456789012:done"}
        output = {"S3OutputPath": "s3://models/out", "NotificationConfig": topic}
        aws.config("c", variant("good"), AsyncInferenceConfig={"OutputConfig": output})
    with refused("Alarms"):
        alarms = {"AutoRollbackConfiguration": {"Alarms": [{"AlarmName": "errors"}]}}
        aws.update("e", other, DeploymentConfig=alarms)
    assert stored(aws) == before


def test_errors_have_the_texts_that_clients_match_on(aws):
    arn = "arn:aws:sagemaker:eu-west-1:000000000000"
    for call, noun, key in [
        (aws.client.describe_model, "model", "ModelName"),
        (aws.client.delete_model, "model", "ModelName"),
        (aws.client.describe_endpoint_config, "endpoint configuration", "EndpointConfigName"),
        (aws.client.delete_endpoint_config, "endpoint configuration", "EndpointConfigName"),
        (aws.client.describe_endpoint, "endpoint", "EndpointName"),
        (aws.client.delete_endpoint, "endpoint", "EndpointName"),
        (aws.client.describe_inference_component, "inference component", "InferenceComponentName"),
    ]:
        with refused(f'Could not find {noun} "a".'):
            call(**{key: "a"})
    with refused('Could not find model "a".'):
        aws.config("a", variant("a"))
    aws.create("a", aws.config("a"))
    with refused(f'Cannot create already existing model "{arn}:model/a".'):
        aws.model("a")
    with refused(f'already existing endpoint configuration "{arn}:endpoint-config/a".'):
        aws.config("a", variant("a"))
    with refused(f'Cannot create already existing endpoint "{arn}:endpoint/a".'):
        aws.create("a", "a")


def test_lists_are_filtered_sorted_and_paged(aws):
    names = [aws.model(f"m{number:02}") for number in range(25)]
    assert len((first := aws.client.list_models())["Models"]) == 10 and first["NextToken"]

    def listed(**given):
        pages = aws.client.get_paginator("list_models").paginate(**given)
        return (each["ModelName"] for page in pages for each in page["Models"])

    assert list(listed()) == names[::-1]
    assert list(listed(SortBy="Name", SortOrder="Ascending", NameContains="M1")) == names[10:20]
    assert list(listed(CreationTimeBefore=0)) == []
    for name in listed():  # A caller who deletes as it goes misses none.
        aws.client.delete_model(ModelName=name)
    assert list(listed()) == []


def test_tags(aws):
    aws.world.serve_deploy(own_model=entry("good"))
    aws.world.settle()
    aws.model("m", Tags=[{"Key": "équipe", "Value": "a"}])
    model = aws.client.describe_model(ModelName="m")["ModelArn"]

    def tags(arn):
        return {e["Key"]: e["Value"] for e in aws.client.list_tags(ResourceArn=arn)["Tags"]}

    for arn, first in [(model, {"équipe": "a"}), (aws.describe("own_model")["EndpointArn"], {})]:
        aws.client.add_tags(ResourceArn=arn, Tags=[{"Key": k, "Value": "b"} for k in "xy"])
        aws.client.delete_tags(ResourceArn=arn, TagKeys=["x"])
        aws.world.restart()
        aws.world.settle()
        assert tags(arn) == first | {"y": "b"}
    with refused("50 tags"):
        aws.client.add_tags(
            ResourceArn=model, Tags=[{"Key": str(n), "Value": ""} for n in range(50)]
        )


def test_every_address_must_lie_under_allow_sources(aws):
    for container in [
        {"ModelDataUrl": "s3://others/model.tar.gz"},
        {"ModelDataUrl": "https://s3.amazonaws.com/others/model.tar.gz"},
        {"ModelDataUrl": "s3://models/../others/model.tar.gz"},
        {"Environment": {"HF_MODEL_ID": "someone/model"}},
        {
            "ModelDataUrl": "s3://models/a",
            "Environment": {"SAGEMAKER_SUBMIT_DIRECTORY": "s3://others/sourcedir.tar.gz"},
        },
    ]:
        with refused("allow_sources", DENIED):
            aws.client.create_model(ModelName="m", PrimaryContainer={"Image": IMAGE, **container})
    with refused("allow_sources", DENIED):
        later = {"OutputConfig": {"S3OutputPath": "s3://others/out"}}
        aws.config("c", variant(aws.model("m")), AsyncInferenceConfig=later)


def test_a_key_sees_and_touches_only_its_names(aws):
    aws.world.serve_deploy(fraud_model=entry("good", env={"TOKEN": "hush-hush"}))
    aws.create("fraud", aws.config("fraud"))
    aws.world.settle()
    arn, stand_in = aws.describe("fraud")["EndpointArn"], aws.state("fraud_model")[1]
    aws.rights = TEAM
    aws.create("churn", aws.config("churn", variant(aws.model("churn", env={"TOKEN": "mine"}))))
    aws.world.settle()
    assert aws.world.record("churn").serving.key == "team"
    assert [each["EndpointName"] for each in aws.client.list_endpoints()["Endpoints"]] == ["churn"]
    assert [each["ModelName"] for each in aws.client.list_models()["Models"]] == ["churn"]
    for call in [
        lambda: aws.describe("fraud"),
        lambda: aws.describe("absent"),
        lambda: aws.model("fraud-2"),
        lambda: aws.config("churn-2", variant("fraud")),
        lambda: aws.config("churn-2", variant(stand_in)),
        lambda: aws.client.describe_model(ModelName=stand_in),
        lambda: aws.create("churn-2", "fraud"),
        lambda: aws.update("churn", "fraud"),
        lambda: aws.update("fraud", "churn"),
        lambda: aws.client.delete_endpoint(EndpointName="fraud"),
        lambda: aws.client.list_tags(ResourceArn=arn),
    ]:
        with refused("not among the `names`", DENIED):
            call()

    aws.rights = Rights("neighbour", frozenset({"deploy"}), ("fraud-*",))
    with refused("not among the `names`", DENIED):
        aws.model("fraud-revision-2")
    aws.rights = TEAM

    def variables(name):
        return aws.client.describe_model(ModelName=name)["PrimaryContainer"].get("Environment")

    assert variables("churn") == {"TOKEN": "mine"}
    aws.rights = Rights("reader", frozenset({"read"}))
    assert (variables("churn"), variables(stand_in)) == (None, None)
    with refused("may not deploy", DENIED):
        aws.client.delete_model(ModelName="churn")
    aws.rights = Rights(is_anonymous=True)
    assert (variables("churn"), variables(stand_in)) == (None, None)
    aws.rights = Rights("caller", frozenset({"invoke"}))
    with refused("may not read", DENIED):
        aws.client.list_endpoints()


def test_a_damaged_resource_is_not_taken_for_deleted(aws):
    aws.model("m")
    (aws.world.folder / "sagemaker-models/m.json").write_text('{"version": 1}')
    aws.world.restart()
    aws.world.step()
    for call in (lambda: aws.client.describe_model(ModelName="m"), lambda: aws.model("m")):
        with refused("cannot be read", "ServiceUnavailable"):
            call()
