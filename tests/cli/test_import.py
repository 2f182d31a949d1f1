import json
from pathlib import Path

import pytest
import yaml
from rehost.configs import ModelArgs
from rehost.configs.sagemaker import instances
from support import rehost, sagemaker, tar, torchserve, write
from support.cluster import PUPPET
from support.sagemaker import variant

REGISTRY = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
TORCH = f"{REGISTRY}/pytorch-inference:2.6.0-cpu-py312"
ON_GPU = TORCH.replace("cpu", "gpu")
PLAIN = {"Image": TORCH, "ModelDataUrl": "s3://models/account/puppet.tar.gz"}
ARGS = {"source": PLAIN["ModelDataUrl"], "image": TORCH}
COMPONENTS = [
    {
        "InferenceComponentName": name,
        "EndpointName": "parts",
        "RuntimeConfig": {"DesiredCopyCount": 2},
        "Specification": specification,
    }
    for name, specification in {
        "en": {
            "ModelName": "plain",
            "ComputeResourceRequirements": {
                "NumberOfCpuCoresRequired": 2,
                "MinMemoryRequiredInMb": 512,
            },
        },
        "de": {
            "Container": {
                "DeployedImage": {"SpecifiedImage": TORCH},
                "ArtifactUrl": PLAIN["ModelDataUrl"],
            }
        },
        "lora": {"BaseInferenceComponentName": "en"},
    }.items()
]


def read(path):
    ingress, *models = yaml.safe_load(path.read_text())["applications"]
    return ingress.get("args", {}), {each["name"]: each["args"] for each in models}


@pytest.fixture(scope="module")
def imported(s3, tmp_path_factory):
    folder, account = tmp_path_factory.mktemp("import"), sagemaker.Account("eu-west-3")
    code = {"inference.py": Path(PUPPET, "code/inference.py").read_text()}
    s3.upload_file(str(tar(folder / "a.tar.gz", code)), "models", "account/puppet.tar.gz")
    s3.upload_file(
        str(tar(folder / "b.tar.gz", {"weights": "1"})), "models", "account/bare/m.tar.gz"
    )
    model, endpoint = account.model, account.endpoint
    plain = model("plain", PLAIN)
    endpoint("simple", variant(plain, count=2))
    endpoint("ingress", variant(plain, "only"))
    capture = {
        "EnableCapture": True,
        "InitialSamplingPercentage": 20,
        "DestinationS3Uri": "s3://logs/c",
        "CaptureOptions": [{"CaptureMode": "Input"}],
    }
    endpoint("split", variant(plain, "A"), variant(plain, "B"), DataCaptureConfig=capture)
    account.client.update_endpoint_weights_and_capacities(
        EndpointName="split",
        DesiredWeightsAndCapacities=[
            {"VariantName": "A", "DesiredWeight": 3, "DesiredInstanceCount": 2}
        ],
    )
    account.scaling.register_scalable_target(
        ServiceNamespace="sagemaker",
        ResourceId="endpoint/split/variant/A",
        ScalableDimension="sagemaker:variant:DesiredInstanceCount",
        MinCapacity=1,
        MaxCapacity=5,
    )
    endpoint(
        "serial", variant(model("two", PLAIN, PLAIN | {"Image": ON_GPU}), kind="ml.g4dn.xlarge")
    )
    outside = {"SAGEMAKER_SUBMIT_DIRECTORY": PLAIN["ModelDataUrl"]}
    many = {
        "Image": TORCH,
        "ModelDataUrl": "s3://models/account/bare/",
        "Mode": "MultiModel",
        "Environment": outside,
    }
    endpoint("many", variant(model("many", many)))
    later = {
        "OutputConfig": {
            "S3OutputPath": "s3://out/a",
            "NotificationConfig": {"SuccessTopic": "arn:aws:sns:eu-west-3:1:t"},
        }
    }
    endpoint("later", variant(plain), AsyncInferenceConfig=later)
    package = account.client.create_model_package(
        ModelPackageName="packed", InferenceSpecification={"Containers": [PLAIN]}
    )
    endpoint("packed", variant(model("packed", {"ModelPackageName": package["ModelPackageArn"]})))
    for name in ("one", "two"):
        env = {
            "GITHUB_PAT": f"hunter-{name}",
            "MAX_TOKENS": "1.10",
            "SAGEMAKER_REGION": "eu-west-1",
        }
        endpoint(f"secret-{name}", variant(model(f"secret-{name}", PLAIN | {"Environment": env})))
    endpoint("custom", variant(model("custom", PLAIN | {"Image": f"{REGISTRY}/ours:1"})))
    endpoint(
        "lost", variant(model("lost", PLAIN | {"ModelDataUrl": "s3://models/account/none.tar.gz"}))
    )
    endpoint(
        "chips",
        variant(model("chips", PLAIN | {"Image": f"{REGISTRY}/pytorch-inference-neuronx:2"})),
    )
    endpoint(
        "builtin", variant(model("builtin", PLAIN | {"Image": f"{REGISTRY}/randomcutforest:1"}))
    )
    endpoint("orphan", variant(plain))
    account.client.delete_endpoint_config(EndpointConfigName="orphan")
    endpoint("parts", variant(plain))
    with sagemaker.front(COMPONENTS) as (url, called), pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        result = rehost("import", "--region", account.region, "--write", "serve.yaml", cwd=folder)
        patch.setenv("AWS_REGION", account.region)
        one = rehost(
            "import", "simple", "--json", "--libraries", "server", "--write", "one.yaml", cwd=folder
        )
        nowhere = rehost("import", "--region", "eu-north-1")
    return result, folder / "serve.yaml", called, one, nowhere


def test_the_table_has_every_endpoint_and_what_it_needs(imported):
    result, _, called, one, nowhere = imported
    table = result.stdout[result.stdout.rindex("Endpoint  ") :].splitlines()[1:-2]
    rows = {line.split()[0]: line.split(None, 2)[2] for line in table}
    expected = {
        **dict.fromkeys(
            ["simple", "ingress", "split", "serial", "many", "later", "packed"], "ready"
        ),
        **dict.fromkeys(["secret-one", "secret-two"], "ready"),
        "custom": "needs set `app` or `command`",
        "lost": "needs none.tar.gz does not exist",
        "orphan": "needs The endpoint config orphan cannot be read",
        "parts": "needs lora is an adapter",
        "chips": "unsupported Inferentia",
        "builtin": "unsupported built-in algorithm",
    }
    assert rows.keys() == expected.keys(), result
    for name, (outcome, _, reason) in {k: v.partition(" ") for k, v in expected.items()}.items():
        assert (rows[name].split()[0], reason in rows[name]) == (outcome, True), rows[name]
    assert (result.returncode, "NotificationConfig is not carried" in result.stdout) == (1, True)
    assert all(each.startswith(("List", "Describe")) for each in called)
    assert (one.returncode, [each["name"] for each in json.loads(one.stdout)["endpoints"]]) == (
        0,
        ["simple"],
    )
    assert (nowhere.returncode, "--region" in nowhere.stderr) == (2, True)


def test_the_config_keeps_names_weights_and_sizes(imported):
    result, path, *_ = imported
    ingress, models = read(path)
    assert ingress["endpoints"] == {
        "ingress": {"variants": {"only": {"model": "ingress.model"}}},
        "split": {
            "variants": {
                "A": {"model": "split.A", "weight": 3},
                "B": {"model": "split.B", "weight": 1},
            },
            "capture": {"destination": "s3://logs/c", "percent": 20, "output": False},
        },
        "serial": {"pipeline": ["serial.1", "serial.2"]},
        "later": {"model": "later", "async": {"output": "s3://out/a"}},
        "parts": {"targets": {"en": "parts.en", "de": "parts.de"}},
    }
    for name, more in {
        "simple": {"replicas": 2},
        "packed": {},
        "split.A": {"replicas": {"min": 1, "max": 5, "initial": 2}},
        "serial.1": {},
        "serial.2": {"gpus": 1, "image": ON_GPU},
        "later": {"timeout_s": 3600, "max_body_mb": 1024},
        "parts.en": {"replicas": 2, "cpus": 2, "memory_mb": 512},
        "parts.de": {"replicas": 2},
    }.items():
        assert models[name] == ARGS | more, name
    assert (models["many"]["multi_model"], {"chips", "builtin"} & models.keys()) == (True, set())
    assert read(path.with_name("one.yaml"))[1]["simple"]["libraries"] == "server"


def test_each_models_values_are_in_a_private_file(imported):
    result, path, *_ = imported
    assert "hunter" not in path.read_text() + result.stdout + result.stderr
    assert path.with_name("serve.yaml.secrets").stat().st_mode & 0o777 == 0o600
    assert not path.with_name("one.yaml.secrets").exists()
    for name in ("one", "two"):
        args = read(path)[1][f"secret-{name}"]
        assert args["env"]["SAGEMAKER_REGION"] == "eu-west-1"
        assert ModelArgs.parse(args).variables() == {
            "GITHUB_PAT": f"hunter-{name}",
            "MAX_TOKENS": "1.10",
            "SAGEMAKER_REGION": "eu-west-1",
        }


def test_gpus_of_instances():
    counts = {
        "c5.xlarge": 0,
        "m6g.large": 0,
        "g4dn.16xlarge": 1,
        "g5.12xlarge": 4,
        "p3.2xlarge": 1,
        "p4d.24xlarge": 8,
    }
    assert {kind: instances.gpus(f"ml.{kind}") for kind in counts} == counts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_torchserve_store(tmp_path, encoding):
    for file, name, version in [("a", "net", "1.0"), ("b", "net", "2.0"), ("c", "other", "1")]:
        torchserve.mar(
            tmp_path / f"store/{file}.mar", name, version, "def handle(data, context): pass"
        )
    lines = [
        "# Ours",
        "inference_address=http\\://0.0.0.0\\:8085",
        "model_store=/home/model-server/store",
        "default_workers_per_model = 2",
        "vmargs=-Xmx1g",
        'models={"net": {\\',
        '  "2.0": {"defaultVersion": true, "marName": "b.mar", "minWorkers": 3, "batchSize": 4}}}',
    ]
    write(
        tmp_path, {"config.properties": "\r\n".join(lines).encode(encoding), "store/torn.mar": "x"}
    )
    given = "config.properties" if encoding == "utf-8" else "store"
    result = rehost("import", given, "--write", "serve.yaml", cwd=tmp_path)
    assert (result.returncode, "Not carried" in result.stdout, "vmargs" in result.stdout) == (
        1,
        True,
        True,
    ), result
    assert "2 of 3" in result.stdout
    usual = {"workers": 2, "timeout_s": 120}
    batched = {"workers": 3, "batch": {"max_size": 4, "max_wait_ms": 100}}
    assert read(tmp_path / "serve.yaml")[1] == {
        "net": {"source": str(tmp_path / "store/b.mar"), **usual, **batched},
        "net.1.0": {"source": str(tmp_path / "store/a.mar"), **usual},
        "other": {"source": str(tmp_path / "store/c.mar"), **usual},
    }
    assert "port: 8085" in (tmp_path / "serve.yaml").read_text()
