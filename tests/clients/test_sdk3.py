"""Release code for version 3 of the SageMaker SDK, as it is written for AWS, runs real models."""

import pytest
from support import close_to, hosting

pytestmark = pytest.mark.ray

START = """
import json
from sagemaker.core.resources import EndpointConfig
from sagemaker.core.shapes import ProductionVariant
from sagemaker.core.training.configs import SourceCode
from sagemaker.serve import ModelBuilder

def builder_of(archive):
    return ModelBuilder(
        image_uri=image,
        s3_model_data_url=archive,
        source_code=SourceCode(source_dir="code", entry_script="inference.py"),
        role_arn=role,
        instance_type=machine,
        env_vars=env,
    )

def predict(rows):
    kind = "application/json"
    return json.load(endpoint.invoke(json.dumps(rows), content_type=kind, accept=kind).body)
"""
DEPLOY = """
builder = builder_of(archive)
model = builder.build()
endpoint = builder.deploy(endpoint_name=name)
"""


@pytest.fixture(scope="module")
def run(notebook_of):
    # Without this variable the SDK asks IAM about the role.
    with notebook_of("sdk3", SAGEMAKER_VALIDATE_ROLE="false") as opened:
        opened(START, image=hosting.IMAGE)
        yield opened


def test_a_model_builder_builds_and_deploys(run, estimators, aws):
    forest = estimators["forest"]
    run(DEPLOY, archive=forest.archive, name="sdk3-built")
    assert "Reading the estimator" in run.printed
    assert run("predict(rows)", rows=forest.rows) == forest.expected
    run("endpoint.delete(); endpoint.wait_for_delete(); model.delete()")
    with hosting.refused("Could not find endpoint"):
        aws.describe("sdk3-built")


@pytest.mark.long
def test_an_endpoint_is_updated(run, estimators, aws):
    forest, boosted = estimators["forest"], estimators["boosted"]
    run(DEPLOY, archive=forest.archive, name="sdk3-updated")
    assert run("predict(rows)", rows=forest.rows) == forest.expected
    # This release of the SDK raises a TypeError at deploy(update_endpoint=True), before any call.
    run(
        """
        model = builder_of(archive).build()
        variant = ProductionVariant(
            variant_name="AllTraffic", model_name=model.model_name, instance_type=machine, initial_instance_count=1
        )
        endpoint.endpoint_config_name = EndpointConfig.create("sdk3-second", [variant]).endpoint_config_name
        endpoint.update()
        endpoint.wait_for_status("InService")
        """,
        archive=boosted.archive,
    )
    assert aws.state("sdk3-updated") == ("InService", "sdk3-second")
    assert run("predict(rows)") == boosted.expected


@pytest.mark.long
def test_a_model_builder_packs_an_estimator_from_memory(run, aws):
    """Without `s3_model_data_url` the SDK uploads to model-builder/, whatever its default prefix."""
    answers, own = run(
        """
        import io
        import numpy
        from sagemaker.serve import ModelServer
        from sagemaker.serve.builder.schema_builder import SchemaBuilder
        from sklearn.linear_model import Ridge

        rows = numpy.random.RandomState(0).randn(6, 3)
        estimator = Ridge().fit(rows, rows @ [1, -2, 3])
        builder = ModelBuilder(
            model=estimator,
            schema_builder=SchemaBuilder(rows, estimator.predict(rows)),
            image_uri="123456789012.dkr.ecr.us-east-1.amazonaws.com/team-serving:1",
            model_server=ModelServer.TORCHSERVE,
            dependencies={"auto": False},
            model_path="packed",
            s3_model_data_url="s3://models/team/packed",
            role_arn=role,
            instance_type=machine,
        )
        builder.build()
        endpoint = builder.deploy(endpoint_name="sdk3-packed")
        numpy.save(body := io.BytesIO(), rows)
        reply = endpoint.invoke(body.getvalue(), content_type="application/x-npy")
        numpy.load(io.BytesIO(reply.body.read())), estimator.predict(rows)
        """
    )
    assert answers == close_to(own, 1e-9)
