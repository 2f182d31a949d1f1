"""A small model of each family, given as SageMaker gives it, through every way in."""

import json
import tarfile
from dataclasses import dataclass

import pytest
from support import (
    CSV,
    JSON,
    built_in,
    close_to,
    eventually,
    lmi,
    mlflow_models,
    rehost,
    releases,
    sagemaker,
    tei,
    tgi,
    transforms,
    triton,
)
from support.hosting import Account
from support.sagemaker import variant

PROMPT = "the cat sat"


@dataclass
class Case:
    image: str
    env: dict
    body: str
    answer: object
    content_type: str = JSON


def greedy_text(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (ids,) = model.generate(**prompt, max_new_tokens=5, do_sample=False)
    return tokenizer.decode(ids, skip_special_tokens=True).removeprefix(PROMPT)


@pytest.fixture(scope="module")
def cases(s3, tmp_path_factory):
    """By contract. Each archive is s3://models/team/families/CONTRACT.tar.gz."""
    root = tmp_path_factory.mktemp("families")
    own_folder = {"HF_MODEL_ID": "/opt/ml/model"}
    generation = json.dumps({"inputs": PROMPT, "parameters": {"max_new_tokens": 5}})
    built_in.small(root / "built-in")
    triton.small_model(root / "triton")
    mlflow_models.write_model(root / "mlflow")
    affine = {"name": "Y", "datatype": "FP32", "shape": [1, 2], "data": [3, 5]}
    found = {
        "built-in": Case("linear-learner:1", {}, "1,2", {"predictions": [{"score": 5.5}]}, CSV),
        "triton": Case(
            triton.IMAGE,
            {triton.DEFAULT: "affine"},
            triton.body({"X": [[1, 2]]}),
            {"model_name": "affine", "model_version": "1", "outputs": [affine]},
        ),
        "mlflow": Case(
            mlflow_models.IMAGE, releases.PIP, '{"inputs": [[1, 2]]}', {"predictions": [3]}
        ),
        "tei": Case(
            tei.image(),
            own_folder,
            json.dumps({"inputs": PROMPT}),
            close_to(tei.vectors(tei.embedder(root / "tei"), [PROMPT])),
        ),
        "tgi": Case(
            tgi.image("2.0.1"),
            own_folder,
            generation,
            [{"generated_text": PROMPT + greedy_text(tgi.model(root / "tgi"))}],
        ),
        "lmi": Case(
            lmi.image(31), {}, generation, {"generated_text": greedy_text(lmi.model(root / "lmi"))}
        ),
    }
    for name, case in found.items():
        with tarfile.open(packed := root / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(root / name, ".")
        s3.upload_file(str(packed), "models", f"team/families/{packed.name}")
        s3.put_object(Bucket="models", Key=f"team/families/{name}/body", Body=case.body)
    return found


def test_import_writes_a_config_that_check_passes(cases, tmp_path, monkeypatch):
    account = sagemaker.Account("ap-south-1")
    for name, case in cases.items():
        source = f"s3://models/team/families/{name}.tar.gz"
        container = {"Image": case.image, "ModelDataUrl": source, "Environment": case.env}
        account.endpoint(name, variant(account.model(name, container)))
    with sagemaker.front() as (url, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        imported = rehost("import", "--region", account.region, "--write", "s.yaml", cwd=tmp_path)
    assert imported.returncode == 0, imported
    checked = rehost("check", "s.yaml", "--json", cwd=tmp_path)
    assert checked.returncode == 0, checked
    contracts = {each["name"]: each["contract"] for each in json.loads(checked.stdout)["models"]}
    assert contracts == {name: name for name in cases}


@pytest.fixture(scope="module")
def hosted(cases, cluster):
    account = Account(f"http://127.0.0.1:{cluster.port}")
    for name, case in cases.items():
        account.model(name, f"team/families/{name}.tar.gz", image=case.image, env=case.env)
    return account


def stored(s3, key):
    eventually(lambda: s3.list_objects_v2(Bucket="models", Prefix=key)["KeyCount"])
    return json.load(s3.get_object(Bucket="models", Key=key)["Body"])


@pytest.mark.ray
def test_an_endpoint_of_the_hosting_api_answers_at_once_and_asynchronously(hosted, cases, s3):
    later = {"OutputConfig": {"S3OutputPath": "s3://models/team/families/answers"}}
    runtime = hosted.client_of("sagemaker-runtime")
    for name in cases:
        hosted.create(name, hosted.config(name, variant(name), AsyncInferenceConfig=later))
    for name, case in cases.items():
        eventually(lambda name=name: hosted.state(name)[0] != "Creating", 300)
        assert hosted.state(name)[0] == "InService", hosted.describe(name)["FailureReason"]
        call = {"EndpointName": name, "ContentType": case.content_type}
        assert json.load(runtime.invoke_endpoint(**call, Body=case.body)["Body"]) == case.answer
        body = f"s3://models/team/families/{name}/body"
        receipt = runtime.invoke_endpoint_async(**call, InputLocation=body)
        assert stored(s3, receipt["OutputLocation"].removeprefix("s3://models/")) == case.answer
    for name in cases:
        hosted.client.delete_endpoint(EndpointName=name)
    listed = hosted.client.list_endpoints
    eventually(lambda: cases.keys().isdisjoint(e["EndpointName"] for e in listed()["Endpoints"]))


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.parametrize("name", ["built-in", "triton", "mlflow", "tei", "tgi", "lmi"])
def test_a_transform_job_gives_the_same_answer(hosted, cases, s3, name):
    folder, case = f"team/families/{name}", cases[name]
    transforms.start(hosted, name, name, folder, {"ContentType": case.content_type})

    def status():
        return transforms.describe(hosted, name)["TransformJobStatus"]

    eventually(lambda: status() != "InProgress", 300)
    assert status() == "Completed", transforms.describe(hosted, name)["FailureReason"]
    assert stored(s3, f"{folder}-out/body.out") == case.answer
