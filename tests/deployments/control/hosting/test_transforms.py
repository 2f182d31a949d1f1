"""Transform jobs with boto3, the real engine and S3. Only Ray and the model are left out."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest
from botocore.exceptions import WaiterError
from rehost.configs import ModelArgs
from rehost.deployments.control.hosting import service, transform_runs, transforms
from rehost.deployments.jobs.transform import hosted, reading, running
from rehost.deployments.jobs.transform.drivers import Ending
from rehost.deployments.jobs.transform.workers import HostedRun
from rehost.deployments.jobs.transform.writing import Writer
from rehost.deployments.requests.rights import Rights
from rehost.sources import places
from support import eventually, hosting
from support.hosting import refused
from support.simulated_serve import entry
from support.transforms import describe, keys, start

DENIED = "AccessDeniedException"
_folders = count()


class Drivers:
    """Keeps each job's spec, and carries it out in a thread when the test says so."""

    def __init__(self):
        self.specs, self.results, self.stopped = {}, {}, set()
        self.notes, self.deleted = [], []

    @property
    def jobs(self):
        return list(self.specs)

    def start(self, job, spec):
        self.specs[job] = spec

    def stop(self, job):
        self.stopped.add(job)

    def ending(self, job):
        if job in self.results:
            return self.results[job].result() if self.results[job].done() else None
        return Ending(is_interrupted=True) if job in self.stopped else None

    def forget(self, job):
        del self.specs[job]

    def note(self, job, text):
        self.notes.append(text)

    def delete_log(self, job):
        self.deleted.append(job)

    def carry_out(self):
        *_, (job, spec) = self.specs.items()

        def check():
            if job in self.stopped:
                raise hosted.Interrupted

        def work():
            try:
                return Ending(hosted.carry_out(spec, HostedRun(None, check)))
            except hosted.Interrupted:
                return Ending(is_interrupted=True)

        self.results[job] = ThreadPoolExecutor(1).submit(work)
        return self.results[job]


@pytest.fixture
def aws(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "Drivers", Drivers)
    with hosting.simulated(tmp_path / "state") as server:
        server.model("m", "shout/", image=None, env={"OWN": "own-secret", "BOTH": "of-model"})
        yield server


def drivers(aws):
    return aws.world.api._runs._drivers


def step(aws):
    for _ in range(3):
        aws.world.step()


def status(aws, name="job"):
    step(aws)
    return describe(aws, name)["TransformJobStatus"]


class Engine:
    """Stands in for `running.run`. It shouts each line, fails on "bad" and waits on "stall"."""

    def __init__(self, s3):
        self.s3, self.folder = s3, f"job{next(_folders)}"
        self.scored, self.is_stalled, self.goes_on = [], threading.Event(), threading.Event()

    def put(self, **files):
        for name, body in files.items():
            self.s3.put_object(Bucket="models", Key=f"{self.folder}/{name}", Body=body)

    @property
    def outputs(self):
        return keys(self.s3, f"{self.folder}-out")

    def __call__(self, plans, job, todo, output, workers, on_progress, hosted_run):
        self.workers, self.stages = workers, [ModelArgs.parse(each.settings) for each in plans]
        with closing(writer := Writer(todo, job, output, on_progress)):
            for piece in (each for parcel in reading.parcels(todo, job, 1) for each in parcel):
                while b"stall" in piece.data and not self.goes_on.wait(0.01):
                    self.is_stalled.set()
                    hosted_run.check()
                if b"bad" in piece.data:
                    piece.failure = f"It got {self.stages[0].variables()['BOTH']}.", 1, 1
                self.scored.append(piece.data)
                piece.data, piece.lines = piece.data.upper(), piece.data.count(b"\n")
                writer.add([piece])
        return writer.result


@pytest.fixture
def engine(s3, monkeypatch):
    script = "def model_fn(folder): pass\ndef transform_fn(model, body, kind, accept): pass\n"
    s3.put_object(Bucket="models", Key="shout/code/inference.py", Body=script)
    monkeypatch.setattr(running, "run", made := Engine(s3))
    monkeypatch.setattr(hosted, "_LOCK_RETRY_S", 0.01)
    return made


def wait(aws, name="job"):
    step(aws)
    drivers(aws).carry_out().result(60)
    step(aws)
    waiter = aws.client.get_waiter("transform_job_completed_or_stopped")
    waiter.wait(TransformJobName=name, WaiterConfig={"MaxAttempts": 1})


def test_a_job_outlives_its_model_and_its_description_echoes_the_request(aws, engine, s3):
    engine.put(a="one\ntwo\n", b="three\n")
    sent = start(
        aws,
        "job",
        "m",
        engine.folder,
        machines={"InstanceCount": 2, "VolumeKmsKeyId": "alias/disks"},
        Environment={"BOTH": "of-the-job"},
        MaxConcurrentTransforms=3,
        ExperimentConfig={"RunName": "nightly"},
    )
    aws.client.delete_model(ModelName="m")
    document = json.loads((aws.world.folder / "sagemaker-transform-jobs/job.json").read_text())
    assert "own-secret" in str(document.pop("secrets")) and "secret" not in str(document.values())
    wait(aws)
    found = describe(aws, "job")
    assert sent.items() <= found.items() and found["TransformJobStatus"] == "Completed"
    assert found["CreationTime"] <= found["TransformStartTime"] <= found["TransformEndTime"]
    assert s3.get_object(Bucket="models", Key=f"{engine.folder}-out/a.out")["Body"].read() == (
        b"ONE\nTWO\n"
    )
    env = {"OWN": "own-secret", "BOTH": "of-the-job", "SAGEMAKER_BATCH": "true"}
    assert (engine.workers, engine.stages[0].variables()) == (6, env)
    assert drivers(aws).jobs == []
    with refused("must be unique", "ResourceInUse"):
        start(aws, "job", "m")
    with refused("in status Completed"):
        aws.client.stop_transform_job(TransformJobName="job")


def test_a_new_job_scores_again_what_an_earlier_one_did(aws, engine):
    """A script may read the date, or a feature store."""
    engine.put(a="one\n")
    for times, name in enumerate(["monday", "tuesday"], 1):
        start(aws, name, "m", engine.folder)
        wait(aws, name)
        assert len(engine.scored) == times


def test_a_failure_names_the_file_and_the_cause_and_no_secret(aws, engine):
    engine.put(a="fine\n", b="bad\n")
    start(aws, "job", "m", engine.folder, Environment={"BOTH": "hush-hush"})
    with pytest.raises(WaiterError) as raised:
        wait(aws)
    assert raised.value.last_response["FailureReason"] == "b, line 1: It got ***."
    assert engine.outputs == ["a.out"]
    start(aws, "empty", "m", "nowhere")
    with pytest.raises(WaiterError) as raised:
        wait(aws, "empty")
    assert "s3://models/nowhere/ does not exist" in raised.value.last_response["FailureReason"]


def test_a_stop_leaves_only_whole_outputs_and_frees_the_lock(aws, engine):
    engine.put(a="one\n", b="two\nthree\nstall\n")
    start(aws, "job", "m", engine.folder, BatchStrategy="SingleRecord")
    step(aws)
    result = drivers(aws).carry_out()
    assert engine.is_stalled.wait(60)
    aws.client.stop_transform_job(TransformJobName="job")
    assert describe(aws, "job")["TransformJobStatus"] == "Stopping"
    step(aws)
    result.result(60)
    assert (status(aws), engine.outputs, b"two\n" in engine.scored) == ("Stopped", ["a.out"], True)
    assert places.at(f"s3://models/{engine.folder}-out").read(".rehost-transform.lock") == b""


def test_the_next_control_waits_for_the_last_ones_driver_and_skips_its_files(aws, engine, caplog):
    engine.put(a="one\n", b="stall\n")
    start(aws, "job", "m", engine.folder)
    step(aws)
    old, began = drivers(aws), describe(aws, "job")["TransformStartTime"]
    old.carry_out()
    assert engine.is_stalled.wait(60)
    aws.world.start_control()
    step(aws)
    result = drivers(aws).carry_out()
    eventually(lambda: "waiting for another that writes" in caplog.text)
    old.stop(*old.jobs)
    old.results[old.jobs[0]].result(60)
    engine.goes_on.set()
    result.result(60)
    assert (status(aws), describe(aws, "job")["TransformStartTime"]) == ("Completed", began)
    assert (engine.scored, engine.outputs) == ([b"one\n", b"stall\n"], ["a.out", "b.out"])


def test_a_job_that_was_stopping_does_not_run_again(aws):
    start(aws, "job", "m")
    step(aws)
    aws.client.stop_transform_job(TransformJobName="job")
    aws.world.restart()
    assert (status(aws), drivers(aws).jobs) == ("Stopped", [])


def test_a_manifest_may_name_only_allowed_files(aws, engine, tmp_path):
    (tmp_path / "a").write_text("private\n")
    manifests = {"own": f"s3://models/{engine.folder}/", "far": "s3://far/", "disk": f"{tmp_path}/"}
    engine.put(a="one\n", **{k: json.dumps([{"prefix": v}, "a"]) for k, v in manifests.items()})
    for name in manifests:
        source = {"S3DataType": "ManifestFile", "S3Uri": f"s3://models/{engine.folder}/{name}"}
        start(aws, name, "m", engine.folder, source=source)
        step(aws)
        failure = drivers(aws).carry_out().result(60).failure
        assert failure is None if name == "own" else "allow_sources" in failure
    assert engine.scored == [b"one\n"]


@pytest.mark.parametrize(
    ("changes", "text", "kind"),
    [
        ({"source": {"S3Uri": "s3://far/in/"}}, "allow_sources", DENIED),
        ({"output": {"S3OutputPath": "s3://models/../far"}}, "allow_sources", DENIED),
        ({"Environment": {"SAGEMAKER_SUBMIT_DIRECTORY": "s3://far/a.tar.gz"}}, "allow_so", DENIED),
        ({"source": {"S3Uri": "https://models/in"}}, "s3://BUCKET/KEY", None),
        ({"source": {"S3DataType": "AugmentedManifestFile"}}, "S3DataType", None),
        ({"output": {"KmsKeyId": "alias/a"}}, "does not support KmsKeyId", None),
        ({"DataCaptureConfig": {"DestinationS3Uri": "s3://models/c"}}, "DataCaptureConfig", None),
        ({"machines": {"InstanceType": "ml.inf2.xlarge"}}, "chips", None),
        ({"DataProcessing": {"InputFilter": "$..a"}}, "is no filter", None),
        (
            {"DataProcessing": {"JoinSource": "Input"}, "output": {"Accept": "application/json"}},
            "the same Accept as ContentType",
            None,
        ),
        ({"Environment": {"HF_MODEL_REVISION": "v2"}}, "HF_MODEL_REVISION", None),
        ({"ModelName": "other"}, 'Could not find model "other"', None),
    ],
)
def test_a_refused_job_is_not_stored(aws, changes, text, kind):
    with refused(text, kind or "ValidationException"):
        start(aws, "job", "m", **changes)
    with refused("Could not find requested job with name: job"):
        describe(aws, "job")


def test_a_key_prefix_may_not_reach_beyond_an_allowed_folder(aws, monkeypatch):
    settings = hosting.SETTINGS.model_copy(update={"allow_sources": ["s3://models/shout"]})
    monkeypatch.setattr("support.simulated_serve.SETTINGS", settings)
    output = {"S3OutputPath": "s3://models/shout/out"}
    with refused("End S3Uri with a slash", DENIED):
        start(aws, "job", "m", source={"S3Uri": "s3://models/shout"}, output=output)
    start(aws, "job", "m", source={"S3Uri": "s3://models/shout/day"}, output=output)


def test_pipelines_and_stand_ins_run_and_models_that_need_a_target_do_not(aws):
    aws.world.serve_deploy(
        listed=entry("x", timeout_s=7), apart=entry("y") | {"runtime_env": {"env_vars": {"A": "b"}}}
    )
    aws.world.settle()
    start(aws, "pipeline", aws.model("two", "first", "second"))
    start(aws, "stand-in", "listed-revision-1")
    step(aws)
    pipeline, stand_in = (spec.stages for spec in drivers(aws).specs.values())
    assert [args["source"] for args, _ in pipeline] == ["s3://models/first", "s3://models/second"]
    version = aws.world.ledger.records["model", "listed"].serving.version
    assert [(args["timeout_s"], own) for args, own in stand_in] == [(7, version)] and version
    with refused("runtime_env"):
        start(aws, "job", "apart-revision-1")
    with refused("Direct"):
        start(aws, "job", aws.model("d", "a", "b", InferenceExecutionConfig={"Mode": "Direct"}))
    many = {"ModelDataUrl": "s3://models/many/", "Mode": "MultiModel"}
    aws.client.create_model(ModelName="many", PrimaryContainer=many)
    with refused("MultiModel"):
        start(aws, "job", "many")


def test_a_key_has_only_its_own_jobs_and_models(aws):
    start(aws, "other", "m")
    aws.model("churn")
    aws.rights = Rights("team", frozenset({"deploy"}), ("churn*",))
    start(aws, "churn-1", "churn", Environment={"A": "b"})
    assert describe(aws, "churn-1")["Environment"] == {"A": "b"}
    for call in (
        lambda: start(aws, "other-2", "churn"),
        lambda: start(aws, "churn-2", "m"),
        lambda: describe(aws, "other"),
        lambda: aws.client.stop_transform_job(TransformJobName="other"),
    ):
        with refused("not among the `names`", DENIED):
            call()
    aws.rights = Rights("team", frozenset({"read"}), ("churn*",))
    assert "Environment" not in describe(aws, "churn-1")
    listed = aws.client.list_transform_jobs()["TransformJobSummaries"]
    assert [each["TransformJobName"] for each in listed] == ["churn-1"]
    with refused("may not deploy", DENIED):
        aws.client.stop_transform_job(TransformJobName="churn-1")


def test_jobs_wait_their_turn_and_only_the_last_finished_ones_are_kept(aws, monkeypatch):
    monkeypatch.setattr(transform_runs, "AT_ONCE", 1)
    monkeypatch.setattr(transform_runs, "KEPT", 1)
    monkeypatch.setattr(transforms, "MAX_UNFINISHED", 3)

    def names(**filters):
        pages = aws.client.get_paginator("list_transform_jobs").paginate(
            PaginationConfig={"PageSize": 1}, **filters
        )
        return list(pages.search("TransformJobSummaries[].TransformJobName"))

    def started():
        step(aws)
        return [name for name in names() if "TransformStartTime" in describe(aws, name)]

    for name in "cba":
        start(aws, name, "m")
    with refused("3 transform jobs", "ResourceLimitExceeded"):
        start(aws, "d", "m")
    assert started() == ["c"] and len(drivers(aws).notes) == 2
    aws.client.stop_transform_job(TransformJobName="c")
    assert (started(), names(StatusEquals="Stopped")) == (["b", "c"], ["c"])
    aws.client.stop_transform_job(TransformJobName="a")
    assert (started(), names(), len(drivers(aws).deleted)) == (["b"], ["a", "b"], 1)
    assert not (aws.world.folder / "sagemaker-transform-jobs/c.json").exists()
