"""Every field of the shapes that `rehost import` and `rehost transform` read, from botocore."""

import datetime
from functools import cache
from itertools import pairwise

import botocore.session
import pytest
from rehost.configs import ConfigError, transform
from rehost.configs.imported import Imported
from rehost.configs.sagemaker import Unreadable, bounds, fields, instances, translate
from rehost.sources.fetching import archives

API = botocore.session.get_session().get_service_model("sagemaker")
KINDS = "Endpoint", "EndpointConfig", "Model", "ModelPackage", "InferenceComponent"
CPU, GPU = "ml.m5.large", "ml.g5.xlarge"


class Account(dict):
    """Resources by kind, and then by name."""

    def describe(self, kind, name):
        if name not in self[kind]:
            raise Unreadable(f"There is no {kind} {name}.")
        return self[kind][name]

    def components(self, endpoint):
        return list(self["InferenceComponent"].values())

    def etag(self, address):
        return '"now"'

    def translated(self):
        return translate(self, {}, "it")


def container(name, **more):
    return {"Image": f"{name}:1", "ModelDataUrl": f"s3://b/{name}.tar.gz", **more}


def uncompressed(address="s3://b/files", kind="S3Object", compression="None"):
    data = {"S3Uri": address, "S3DataType": kind, "CompressionType": compression}
    return {"Image": "i:1", "ModelDataSource": {"S3DataSource": data}}


def account(model=None, variant=None, live=None, package=None, component=None, **config):
    """What the tests vary is named `it`."""
    variant = {"VariantName": "A", "ModelName": "it", "InstanceType": CPU} | (variant or {})
    second = [] if component else [{"VariantName": "B", "ModelName": "other"}]
    live = {"VariantName": "A", **(live or {})}
    endpoint = {"EndpointConfigName": "it", "EndpointStatus": "InService"}
    endpoint["ProductionVariants"] = [live]
    if config.pop("shadowed", False):
        config["ShadowProductionVariants"] = [variant | {"VariantName": "S"}]
        endpoint["ShadowProductionVariants"] = [live | {"VariantName": "S"}]
    return Account(
        Endpoint={"it": endpoint},
        EndpointConfig={"it": {"ProductionVariants": [variant, *second], **config}},
        Model={
            "it": model or {"PrimaryContainer": container("usual")},
            "other": {"PrimaryContainer": container("other")},
        },
        ModelPackage={"it": package} if package else {},
        InferenceComponent={"it": {"InferenceComponentName": "c", **component}}
        if component
        else {},
    )


POOLS = {
    "InstanceType": None,
    "InstancePools": [
        {"InstanceType": CPU, "Priority": 2},
        {"InstanceType": GPU, "Priority": 1, "ModelNameOverride": "other"},
    ],
}


def packaged(first=None, **more):
    first = first or container("usual")
    named = {"Name": "fast", "Containers": [first | {"Image": "fast-gpu:1"}]}
    package = {
        "InferenceSpecification": {"Containers": [first]},
        "AdditionalInferenceSpecifications": [named],
    }
    return {"model": {"PrimaryContainer": {"ModelPackageName": "it", **more}}, "package": package}


def of_components(**component):
    return account(variant={"ModelName": None}, component=component)


@cache
def accounts():
    """Between them, they give each field a setting in which it matters."""
    direct = {"InferenceExecutionConfig": {"Mode": "Direct"}}
    capture = {"DestinationS3Uri": "s3://c", "InitialSamplingPercentage": 9, "CaptureOptions": []}
    running = {"InstancePools": [{"InstanceType": CPU, "CurrentInstanceCount": 1}]}
    idle = {"InstancePools": [{"InstanceType": CPU, "CurrentInstanceCount": 0}]}
    found = [
        account(
            shadowed=True, DataCaptureConfig=capture, AsyncInferenceConfig={"OutputConfig": {}}
        ),
        account(variant={"ServerlessConfig": {"MaxConcurrency": 1}}, shadowed=True),
        *(account(variant=POOLS, live=live, shadowed=True) for live in (running, idle)),
        account(variant=POOLS | {"InstancePools": POOLS["InstancePools"][::-1]}, shadowed=True),
    ]
    packed = uncompressed("s3://b/m.tar.gz", compression="Gzip")
    for first in (container("usual"), packed):
        for chosen in ({}, {"InferenceSpecificationName": "fast"}):
            parts = packaged(first, **chosen)
            listed = {"Containers": [parts["model"]["PrimaryContainer"]]}
            found += [account(parts["model"] | direct, package=parts["package"])]
            found += [account(listed, package=parts["package"])]
        found += [account({"PrimaryContainer": first}), account({"Containers": [first, first]})]
    own = {"Container": {"ArtifactUrl": "s3://b/own.tar.gz"}, "InstanceType": CPU}
    both = [own, {"ModelName": "other", "InstanceType": GPU}]
    for count in (0, 1):
        placed = {"PlacementStatus": [{"InstanceType": GPU, "CurrentCopyCount": count}]}
        found.append(of_components(Specifications=both, RuntimeConfig=placed))
    return [*found, of_components(Specification=own)]


def leaves(shape, path=()):
    """Each field that holds no others, by its path, with values to try. A 0 is a list's start."""
    if shape.type_name == "structure":
        for name, member in shape.members.items():
            yield from leaves(member, (*path, name))
    elif shape.type_name == "list":
        yield from leaves(shape.member, (*path, 0))
    else:
        samples = {
            "string": getattr(shape, "enum", None) or ["s3://b/sample", "fast", ""],
            "boolean": [True, False],
            "map": [{"KEY": "value"}, {}],
            "timestamp": [datetime.datetime(2026, 1, 1)],
        }
        yield (
            path,
            [GPU, CPU]
            if path[-1] == "InstanceType"
            else samples.get(shape.type_name, [4000, 1, 0]),
        )


def put(shape, path, value):
    if not path:
        return value
    step, *rest = path
    if step == 0:
        return [put((shape or [None])[0], rest, value), *(shape or [])[1:]]
    return (shape or {}) | {step: put((shape or {}).get(step), rest, value)}


def varied(before, kind, path, value):
    after = Account(before | {kind: before[kind] | {"it": put(before[kind]["it"], path, value)}})
    try:
        return after.translated()
    except Unreadable as error:  # The field names a resource, and so it was read.
        return Imported("it", needs=[str(error)])
    except (KeyError, TypeError):  # The account lacks a field that the API requires beside it.
        return None


def fate(kind, path, values):
    """The field that is refused or noted, or `honoured` if its values change the translation."""
    for before in (each for each in accounts() if each[kind]):
        found = list(filter(None, (varied(before, kind, path, value) for value in values)))
        said = " ".join(line for each in found for line in [*each.unsupported, *each.notes])
        for name in filter(None, path):
            if f"'s {name}." in said or f"Its {name} is not carried" in said:
                return name
        if any(each != found[0] for each in found):
            return "honoured"
    return None


def test_each_field_is_honoured_or_named_or_has_no_bearing():
    """A field that botocore gains is refused, and fails this test until it has been judged."""
    fates = {}
    for kind in KINDS:
        for path, values in leaves(API.operation_model(f"Describe{kind}").output_shape):
            names = [kind, *filter(None, path)]
            if all(fields.RESOURCES.fate(*pair) != "echoed" for pair in pairwise(names)):
                fates[path] = fate(kind, path, values)
    # The type only tells several specifications apart.
    assert [path for path in fates if not fates[path]] == [("Specification", "InstanceType")]
    assert set(fates.values()) - {"honoured", None} == {
        *("NotificationConfig", "VpcConfig", "EnableNetworkIsolation"),
        *("AcceleratorType", "ExplainerConfig", "AdditionalModelDataSources", "ManifestS3Uri"),
        *("ManifestEtag", "ProductId", "AdditionalS3DataSource", "IsCheckpoint", "BaseModel"),
        *("SourceAlgorithmSpecification", "ManagedStorageType"),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_of_a_later_api_is_refused_by_name(kind):
    before = next(each for each in accounts() if each[kind] and not each.translated().unsupported)
    assert f"its {kind}'s Novelty" in varied(before, kind, ["Novelty"], "on").unsupported[0]
    for unset in ("", [], {}, False):
        assert varied(before, kind, ["Novelty"], unset) == before.translated()


def test_each_field_of_a_scaling_target():
    """Scaling policies are not read. They only say when a replica is added."""
    scaling = botocore.session.get_session().get_service_model("application-autoscaling")
    target = {
        "ResourceId": "endpoint/it/variant/A",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        "MinCapacity": 2,
        "MaxCapacity": 5,
    }
    # These say who scales the target, and when.
    idle = (
        "ServiceNamespace PredictedCapacity RoleARN CreationTime SuspendedState ScalableTargetARN"
    )
    assert set(scaling.shape_for("ScalableTarget").members) == {*target, *idle.split()}
    serverless = {"ScalableDimension": "sagemaker:variant:DesiredProvisionedConcurrency"}
    made = translate(account(), bounds([target, target | serverless | {"MaxCapacity": 9}]), "it")
    assert made.models["it.A"]["replicas"] == {"min": 2, "max": 5}


def test_each_field_of_a_transform_job_is_honoured_or_refused_or_idle():
    shape = API.operation_model("DescribeTransformJob").output_shape
    for path, (value, *_) in [*leaves(shape), *leaves(API.shape_for("CreateTransformJobRequest"))]:
        try:
            options, idle = transform.from_request(put({}, path, value))
        except ConfigError as error:
            assert path[0] in str(error)
        else:
            assert list(options.values()) == [value] or idle == [path[0]], path


def test_the_named_specification_of_a_package_is_taken():
    made = account(variant={"InstanceType": GPU}, **packaged(InferenceSpecificationName="fast"))
    made["ModelPackage"]["it"]["InferenceSpecification"]["Containers"] = [{"ProductId": "unused"}]
    found = made.translated()
    assert (found.result, found.models["it.A"]) == (
        "ready",
        {"source": "s3://b/usual.tar.gz", "image": "fast-gpu:1", "gpus": 1},
    )
    with pytest.raises(Unreadable, match="no InferenceSpecification slow"):
        account(**packaged(InferenceSpecificationName="slow")).translated()


@pytest.mark.parametrize(
    ("running", "image", "gpus", "result"),
    [
        ([], "other:1", 1, "ready"),
        ([GPU], "other:1", 1, "ready"),
        ([CPU], "usual:1", None, "ready"),
        ([CPU, GPU], "other:1", 1, "needs"),
    ],
)
def test_the_instance_pool_that_runs_gives_the_model_and_its_gpu(running, image, gpus, result):
    live = {"InstancePools": [{"InstanceType": k, "CurrentInstanceCount": 1} for k in running]}
    found = account(variant=POOLS, live=live).translated()
    args = found.models["it.A"]
    assert (args["image"], args.get("gpus"), found.result) == (image, gpus, result)


def test_a_component_takes_the_specification_that_has_copies():
    listed = [{"ModelName": "it", "InstanceType": CPU}, {"ModelName": "other", "InstanceType": GPU}]
    placed = {"PlacementStatus": [{"InstanceType": GPU, "CurrentCopyCount": 1}]}
    found = of_components(Specifications=listed, RuntimeConfig=placed).translated()
    assert found.models["it.c"]["image"] == "other:1"


@pytest.mark.parametrize(
    ("given", "source"),
    [
        (uncompressed("s3://b/model.joblib"), "s3://b/model.joblib"),
        (uncompressed("s3://b/model.pth.tar"), "s3://b/model.pth.tar"),
        (uncompressed("s3://b/files", "S3Prefix"), "s3://b/files/"),
        (container("m", ModelDataETag="now"), "s3://b/m.tar.gz"),
    ],
)
def test_the_source_is_passed_on(given, source):
    found = account({"PrimaryContainer": given}).translated()
    assert (found.result, found.models["it.A"]["source"]) == ("ready", source)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        *(
            ({"model": {"PrimaryContainer": uncompressed(f"s3://b/m{suffix}")}}, "CompressionType")
            for suffix in archives.SUFFIXES
        ),
        (packaged(container("m", ModelDataETag="then")), "has been replaced"),
        (packaged(ModelDataUrl="s3://b/own.tar.gz"), "names two models"),
    ],
)
def test_what_would_be_another_model_is_refused(parts, message):
    assert message in account(**parts).translated().unsupported[0]


def test_every_instance_type_with_a_gpu_gets_one():
    for kind in API.shape_for("ProductionVariantInstanceType").enum:
        assert bool(instances.gpus(kind)) == kind.startswith(("ml.g", "ml.p")), kind
        is_known = kind[3] in "cmrgp" or kind.startswith("ml.t2")
        assert instances.has_other_chips(kind) != is_known, kind
