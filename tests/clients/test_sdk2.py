"""Release code for version 2 of the SageMaker SDK, as it is written for AWS, runs real models."""

import json

import pytest
import torch
from support import CSV, JSON, SENTIMENT, close_to, parsed, releases, tiny, trained, write
from support.cluster import model
from support.hosting import refused
from support.notebook import CellError

pytestmark = pytest.mark.ray

START = """
import logging
import sagemaker
from sagemaker.sklearn import SKLearnModel

logging.basicConfig(level=logging.INFO)  # The SDK shows an endpoint's log at this level.
session = sagemaker.Session()

def sklearn_model(archive):
    return SKLearnModel(
        archive, role, "code/inference.py", framework_version="1.2-1", env=env, sagemaker_session=session
    )
"""
UPDATE = """
second.create(machine)
predictor.update_endpoint(initial_instance_count=1, instance_type=machine, model_name=second.name)
"""
TRANSFORM = """
transformer = second.transformer(1, machine, accept=kind, assemble_with="Line", **options)
transformer.transform(data, content_type=kind, split_type="Line")
sagemaker.s3.S3Downloader.read_file(f"{transformer.output_path}/rows.out", session)
"""


@pytest.fixture(scope="module")
def run(notebook_of):
    with notebook_of("sdk2") as opened:
        opened(START)
        yield opened


@pytest.fixture
def transform(run, s3, tmp_path):
    """Has the notebook's model `second` transform one file, and returns the output."""

    def transform(text, kind, **options):
        s3.put_object(Bucket="models", Key=f"team/inputs/{tmp_path.name}/rows", Body=text)
        data = f"s3://models/team/inputs/{tmp_path.name}/"
        return run(TRANSFORM, data=data, kind=kind, options=options)

    return transform


def numbers(text):
    return [each for row in parsed(text.encode(), CSV) for each in row]


def delete(run, aws):
    name = run("predictor.delete_endpoint(); predictor.endpoint_name")
    aws.client.get_waiter("endpoint_deleted").wait(EndpointName=name, WaiterConfig={"Delay": 1})
    with pytest.raises(CellError, match="ValidationError.* not found"):
        run(
            "session.sagemaker_runtime_client.invoke_endpoint(EndpointName=name, Body='1')",
            name=name,
        )


def test_scikit_learn(run, transform, estimators, aws):
    forest, boosted = estimators["forest"], estimators["boosted"]
    run(
        "predictor = sklearn_model(archive).deploy(1, machine, endpoint_name='sdk2-sklearn')",
        archive=forest.archive,
    )
    assert run("predictor.predict(rows)", rows=forest.rows) == forest.expected
    run(f"second = sklearn_model(archive)\n{UPDATE}", archive=boosted.archive)
    assert run("predictor.predict(rows)") == boosted.expected
    assert numbers(transform(trained.as_csv(boosted.rows), CSV)) == boosted.expected
    assert "Reading the estimator" in run.printed
    delete(run, aws)


@pytest.mark.long
def test_xgboost(run, transform, s3, tmp_path, aws):
    boosters = trained.by_release(s3, "sagemaker-xgboost:1.7-1", tmp_path)
    first, second = boosters["pickle"], boosters["json"]
    script = """
        import xgboost
        def model_fn(folder):
            return xgboost.Booster(model_file=folder + "/model.json")
    """
    run(
        """
        from sagemaker.xgboost import XGBoostModel, XGBoostPredictor

        image = sagemaker.image_uris.retrieve("xgboost", session.boto_region_name, "1.7-1")
        first = sagemaker.Model(image, archive, role, XGBoostPredictor, env)
        predictor = first.deploy(
            1, machine, sagemaker.serializers.CSVSerializer(), endpoint_name="sdk2-xgboost"
        )
        """,
        archive=first.archive,
    )
    predict = "[float(each) for row in predictor.predict(rows) for each in row]"
    assert run(predict, rows=trained.as_csv(first.rows)) == first.expected
    run(
        "second = XGBoostModel(archive, role, script, '1.7-1', env=env, sagemaker_session=session)"
        + UPDATE,
        archive=second.archive,
        script=write(tmp_path, {"inference.py": script}) / "inference.py",
    )
    assert run(predict) == second.expected
    assert numbers(transform(trained.as_csv(second.rows), CSV)) == second.expected
    delete(run, aws)


@pytest.mark.long
def test_pytorch(run, transform, s3, tmp_path, aws):
    script = """
        import torch
        def model_fn(folder):
            network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
            network.load_state_dict(torch.load(folder + "/weights.pth"))
            return network
    """
    torch.manual_seed(0)
    rows, archives, expected = torch.randn(5, 3), [], []
    for name in ("first", "second"):
        network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
        torch.save(network.state_dict(), write(tmp_path / name, {}) / "weights.pth")
        archives.append(trained.upload(s3, tmp_path / name))
        expected.append(close_to(network(rows).tolist()))
    run(
        """
        import numpy
        from sagemaker.pytorch import PyTorchModel

        first, second = (
            PyTorchModel(each, role, script, "1.13.1", "py39", env=env, sagemaker_session=session)
            for each in archives
        )
        predictor = first.deploy(1, machine, endpoint_name="sdk2-pytorch")
        """,
        archives=archives,
        script=write(tmp_path, {"inference.py": script}) / "inference.py",
    )
    predict = "predictor.predict(numpy.float32(rows))"
    assert run(predict, rows=rows.tolist()) == expected[0]
    run(UPDATE)
    assert run(predict) == expected[1]
    output = transform(trained.as_csv(rows.tolist()), CSV)
    assert parsed(output.encode(), CSV) == expected[1]
    delete(run, aws)


@pytest.mark.long
def test_hugging_face(run, transform, s3, tmp_path, aws):
    import transformers

    texts, task = ["The film was very good", "Its slow ending was not"], "text-classification"
    hub_id = SENTIMENT.removeprefix("hf://")
    tuned = tiny.encoder(tmp_path / "tuned", "bert", "AutoModelForSequenceClassification")
    before, after = (transformers.pipeline(task, each)(texts) for each in (hub_id, str(tuned)))
    run(
        """
        from sagemaker.huggingface import HuggingFaceModel

        versions = {"transformers_version": "4.26", "pytorch_version": "1.13", "py_version": "py39"}
        env = {**env, "HF_TASK": task}
        first = HuggingFaceModel(role, env={**env, "HF_MODEL_ID": hub_id}, **versions)
        second = HuggingFaceModel(role, archive, env=env, sagemaker_session=session, **versions)
        predictor = first.deploy(1, machine, endpoint_name="sdk2-hub")
        """,
        task=task,
        hub_id=hub_id,
        archive=trained.upload(s3, tuned),
    )
    assert run("predictor.predict({'inputs': texts})", texts=texts) == close_to(before)
    run(UPDATE)
    assert run("predictor.predict({'inputs': texts})") == close_to(after)
    lines = "".join(json.dumps({"inputs": each}) + "\n" for each in texts)
    output = transform(lines, JSON, strategy="SingleRecord")
    assert list(map(json.loads, output.splitlines())) == close_to([[each] for each in after])
    delete(run, aws)


@pytest.mark.long
def test_a_deploy_shows_the_log_and_another_updates_the_endpoint(run, estimators, aws):
    forest, boosted = estimators["forest"], estimators["boosted"]
    deploy = "predictor = sklearn_model(archive).deploy(1, machine, endpoint_name='sdk2-again', **options)"
    run(deploy, archive=forest.archive, options={"endpoint_logging": True})
    assert "Reading the estimator" in run.printed
    assert run("predictor.predict(rows)", rows=forest.rows) == forest.expected
    run(deploy, archive=boosted.archive, options={"update_endpoint": True})
    assert run("predictor.predict(rows)") == boosted.expected

    _, name = aws.state("sdk2-again")  # The SDK names the new config after its model.
    aws.client.describe_model(ModelName=name)
    run("predictor.delete_model()")
    with refused("Could not find model"):
        aws.client.describe_model(ModelName=name)
    assert run("predictor.predict(rows)") == boosted.expected
    delete(run, aws)


@pytest.mark.long
def test_two_inference_components_share_an_endpoint(run, estimators, aws):
    forest, boosted = estimators["forest"], estimators["boosted"]
    run(
        """
        from sagemaker.compute_resource_requirements import ResourceRequirements
        from sagemaker.enums import EndpointType

        one, other = (
            sklearn_model(each).deploy(
                1,
                machine,
                endpoint_name="sdk2-shared",
                endpoint_type=EndpointType.INFERENCE_COMPONENT_BASED,
                resources=ResourceRequirements(requests={"memory": 512, "copies": 1}),
            )
            for each in archives
        )
        """,
        archives=[forest.archive, boosted.archive],
    )
    answers = run("one.predict(rows), other.predict(rows)", rows=forest.rows)
    assert answers == [forest.expected, boosted.expected]
    run("one.delete_predictor(wait=True)")
    assert run("other.predict(rows)") == boosted.expected
    with pytest.raises(CellError, match="ValidationError"):
        run("one.predict(rows)")
    run("other.delete_predictor(wait=True); predictor = other")
    delete(run, aws)


@pytest.mark.long
@pytest.mark.parametrize("shows_log", [False, True])
def test_a_failed_deploy_raises_with_the_cause(run, s3, tmp_path, aws, shows_log):
    name = f"sdk2-broken-{shows_log}"
    with pytest.raises(CellError, match=r"(?s)UnexpectedStatusException.*Reason: .*model\.joblib"):
        run(
            "sklearn_model(archive).deploy(1, machine, endpoint_name=name, endpoint_logging=shows_log)",
            archive=trained.upload(s3, write(tmp_path / "empty", {"notes.txt": "No estimator"})),
            name=name,
            shows_log=shows_log,
        )
    assert aws.state(name) == ("Failed", name)
    assert ("Reading the estimator" in run.printed) == shows_log


@pytest.mark.long
def test_a_predictor_updates_a_model_of_the_serve_config(
    run, s3, estimators, cluster, aws, tmp_path
):
    files = {"code/inference.py": trained.SKLEARN_SCRIPT}
    forest = trained.by_release(s3, trained.SKLEARN, tmp_path, files)["forest"]
    boosted = estimators["boosted"]
    with cluster.serving(model("sdk2-listed", forest.archive, env=releases.PIP)):
        run("predictor = sagemaker.sklearn.SKLearnPredictor('sdk2-listed')")
        assert run("predictor.predict(rows)", rows=forest.rows) == forest.expected
        run("predictor.update_endpoint(initial_instance_count=2, instance_type=machine)")
        (variant,) = aws.describe("sdk2-listed")["ProductionVariants"]
        assert (variant["DesiredInstanceCount"], variant["CurrentInstanceCount"]) == (2, 2)
        assert run("predictor.predict(rows)") == forest.expected
        run(f"second = sklearn_model(archive)\n{UPDATE}", archive=boosted.archive)
        assert run("predictor.predict(rows)") == boosted.expected
        delete(run, aws)
