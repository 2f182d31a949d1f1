"""`rehost transform` against a real cluster of two nodes, and on its own."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import CSV, REPOSITORY, eventually, write
from support.cluster import ENVIRONMENT, Process, config, ingress, model

pytestmark = pytest.mark.ray

DOUBLER = """
import os, signal, time
def model_fn(folder): return os.environ.get("NOTES")
def transform_fn(notes, body, kind, accept):
    assert os.environ["SAGEMAKER_BATCH"] == "true"
    rows = [line.split(",") for line in body.splitlines()]
    if notes:
        open(f"{notes}/worker-{os.getpid()}", "w").close()
        if ["13"] in rows and not os.path.exists(f"{notes}/crashed"):
            open(f"{notes}/crashed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        while int(rows[0][0]) > 3000 and not os.path.exists(f"{notes}/go"): time.sleep(0.01)
    return "\\n".join(str(int(os.environ.get("FACTOR", 2)) * sum(map(int, row))) for row in rows), "text/csv"
"""
LINES = ["--content-type", CSV, "--split-type", "Line", "--assemble-with", "Line"]


def column(numbers):
    return "".join(f"{number}\n" for number in numbers)


def command(*arguments):
    return {
        "args": ["rehost", "transform", *map(str, arguments)],
        "env": os.environ | ENVIRONMENT,
        "text": True,
    }


def transform(*arguments):
    return subprocess.run(**command(*arguments), capture_output=True)


def outputs(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("[!.]*") if p.is_file()}


@pytest.fixture
def doubler(tmp_path):
    return write(tmp_path / "doubler", {"code/inference.py": DOUBLER})


def test_xgboost_on_this_machine_with_a_join(tmp_path):
    import xgboost

    rows = np.random.default_rng(0).random((3000, 4)).round(3)
    booster = xgboost.train({}, xgboost.DMatrix(rows, rows[:, 0]), 3)
    booster.save_model(write(tmp_path / "model", {}) / "xgboost-model.json")
    clean = "".join(f"id{n},{','.join(map(str, r))}\r\n" for n, r in enumerate(rows))
    semicolons = clean.replace(",", ";")
    alike = {"semicolons": semicolons, "mac": clean.replace(",", "\t").replace("\n", "")}
    doubtful = {"commas": semicolons.replace(".", ","), "titled": f"Sales,,,,\n{clean}"}
    write(tmp_path / "in", {"in.csv": clean, **alike, **doubtful})
    joining = ["--input-filter", "$[1:]", "--join-source", "Input", "--output-filter", "$[0,-1]"]
    places = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    result = transform(tmp_path / "model", *places, *LINES, *joining, "--max-payload-mb", 0.01)
    assert (result.returncode, "9000 records" in result.stdout) == (1, True), result
    assert "commas, line 1: Both ';' and commas" in result.stdout
    assert "titled, line 1: It has no values" in result.stdout
    assert len(set(outputs(tmp_path / "out").values())) == 1
    ids, scores = zip(
        *(line.split(",") for line in outputs(tmp_path / "out")["in.csv.out"].splitlines()),
        strict=True,
    )
    assert ids == tuple(f"id{number}" for number in range(3000))
    np.testing.assert_allclose(
        list(map(float, scores)), booster.predict(xgboost.DMatrix(rows)), atol=1e-6
    )


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with Process(
        [sys.executable, REPOSITORY / "tests/support/two_nodes.py"], folder, folder / "log"
    ) as process:
        eventually((folder / "address").exists, explain=lambda: process.log)
        yield folder, ["--address", (folder / "address").read_text()]


def test_a_bad_record_fails_its_file_alone_and_a_rerun_does_the_rest(nodes, doubler, tmp_path):
    files = {
        "a.csv": column(range(900)),
        "deep/b.csv": "\ufeff1,2\n\n3",
        "empty.csv": "",
        ".DS_Store": "x",
    }
    files |= {
        "bad.csv": column([*range(700), "", "seven", *range(50), "eight"]),
        "wide.csv": "1".encode("utf-16"),
    }
    write(tmp_path / "in", files)
    job = [
        doubler,
        "--input",
        tmp_path / "in",
        "--output",
        tmp_path / "out",
        *LINES,
        "--max-payload-mb",
        0.001,
        *nodes[1],
    ]
    result = transform(*job)
    assert (result.returncode, "2 files failed" in result.stdout) == (1, True), result
    assert "bad.csv, line 702: The model answered 500" in result.stdout
    assert (
        "'seven'" in result.stdout,
        "wide.csv, line 1: The file is not UTF-8" in result.stdout,
    ) == (True, True)
    done = {"a.csv.out": column(range(0, 1800, 2)), "deep/b.csv.out": "6\n6\n", "empty.csv.out": ""}
    assert outputs(tmp_path / "out") == done

    written_at = (tmp_path / "out/a.csv.out").stat().st_mtime_ns
    write(tmp_path / "in", {"bad.csv": "7", "wide.csv": "1", "deep/b.csv": "5"})
    result = transform(*job)
    assert (result.returncode, "Skipped 2 files" in result.stdout) == (0, True), result
    assert outputs(tmp_path / "out") == done | {
        "bad.csv.out": "14\n",
        "wide.csv.out": "2\n",
        "deep/b.csv.out": "10\n",
    }
    assert (tmp_path / "out/a.csv.out").stat().st_mtime_ns == written_at

    # What another model wrote is not done.
    assert transform(*job, "--env", "FACTOR=3").returncode == 0
    assert outputs(tmp_path / "out")["a.csv.out"] == column(range(0, 2700, 3))


def test_a_job_file_on_s3_through_a_pipeline_of_a_config(nodes, doubler, s3, tmp_path):
    for name in ("a", "sub/b", "unlisted"):
        s3.put_object(
            Bucket="models",
            Key=f"job/in/{name}.gz",
            Body=gzip.compress(column(range(300)).encode()),
        )
    s3.put_object(
        Bucket="models",
        Key="job/manifest",
        Body=json.dumps([{"prefix": "s3://models/job/in/"}, "a.gz", "sub/b.gz"]),
    )
    applications = [
        ingress(endpoints={"twice": {"pipeline": ["one", "one"]}}),
        model("one", doubler),
    ]
    request = {
        "TransformJobName": "nightly",
        "ModelName": "twice",
        "Environment": {"FACTOR": "5"},
        "BatchStrategy": "SingleRecord",
        "TransformInput": {
            "DataSource": {
                "S3DataSource": {"S3DataType": "ManifestFile", "S3Uri": "s3://models/job/manifest"}
            },
            "ContentType": CSV,
            "CompressionType": "Gzip",
            "SplitType": "Line",
        },
        "TransformOutput": {"S3OutputPath": "s3://models/job/out", "AssembleWith": "Line"},
        "TransformResources": {"InstanceType": "ml.m5.large", "InstanceCount": 1},
    }
    write(
        tmp_path,
        {"serve.yaml": yaml.safe_dump(config(1, applications)), "job.json": json.dumps(request)},
    )
    job = [tmp_path / "serve.yaml", "--job", tmp_path / "job.json", *nodes[1]]
    result = transform(*job)
    assert (result.returncode, "Not used: TransformResources" in result.stderr) == (0, True), result
    for name in ("a", "sub/b"):
        found = s3.get_object(Bucket="models", Key=f"job/out/{name}.gz.out")["Body"].read().decode()
        assert found == column(range(0, 7500, 25))
    assert transform(*job).stdout.startswith("Skipped 2 files")


def test_the_models_own_parameters_fill_what_the_job_leaves_open(nodes, tmp_path):
    code = """
        def model_fn(folder): pass
        def execution_parameters_fn(): return {"BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": 1}
        def transform_fn(model, body, kind, accept): return f"<{body}>"
    """
    write(tmp_path, {"model/code/inference.py": code, "in/a": "1\n2\n"})
    result = transform(
        tmp_path / "model",
        "--input",
        tmp_path / "in",
        "--output",
        tmp_path / "out",
        *LINES[:4],
        *nodes[1],
    )
    assert outputs(tmp_path / "out") == {"a.out": "<1><2>"}, result


def test_a_model_that_does_not_load(nodes, tmp_path):
    code = "def model_fn(d): raise ValueError('no weights')\ndef predict_fn(x, m): return x"
    write(tmp_path, {"model/code/inference.py": code, "in/a": "1"})
    result = transform(
        tmp_path / "model", "--input", tmp_path / "in", "--output", tmp_path / "out", *nodes[1]
    )
    assert (result.returncode, "no weights" in result.stderr, outputs(tmp_path / "out")) == (
        2,
        True,
        {},
    ), result


@pytest.mark.long
def test_one_file_is_spread_and_outlasts_a_killed_worker_and_node(nodes, doubler, tmp_path):
    notes = write(tmp_path / "notes", {})
    write(tmp_path / "in", {"a.csv": column(range(6000))})
    places = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--env", f"NOTES={notes}"]
    with subprocess.Popen(
        **command(doubler, *places, *LINES, "--batch-strategy", "SingleRecord", *nodes[1])
    ) as job:
        try:
            # One on each node, and one in place of the one that crashed.
            eventually(lambda: len(list(notes.glob("worker-*"))) >= 3)
            Path(nodes[0], "kill-a-node").touch()
            eventually((nodes[0] / "killed").exists)
            assert outputs(tmp_path / "out") == {}
            (notes / "go").touch()
            assert job.wait(180) == 0
        finally:
            job.kill()
    assert outputs(tmp_path / "out") == {"a.csv.out": column(range(0, 12000, 2))}
