import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import cortex, eventually
from support.cluster import model

pytestmark = pytest.mark.ray

WORKER = """
    import json, os, time
    class PythonPredictor:
        def __init__(self, config, job_spec):
            self.config, self.spec = config, job_spec
            assert not config.get("refuse"), "cannot start"
        def note(self, value):
            with open(self.config["out"], "a") as file:
                file.write(json.dumps(value) + "\\n")
        def predict(self, payload, batch_id):
            if "die" in payload and not os.path.exists(self.config["out"] + ".died"):
                open(self.config["out"] + ".died", "w").close()
                os._exit(1)
            if "hang" in payload:
                self.note(os.getpid())
                time.sleep(600)
            assert "bad" not in payload
            self.note(payload)
        def on_job_complete(self):
            self.note({"done": self.spec["total_batch_count"], "nested": self.config["nested"]})
"""


@pytest.mark.long
def test_every_generation_over_http_on_its_old_url(cluster, tmp_path):
    names = cortex.generations(tmp_path)
    with cluster.serving(*[model(name, tmp_path, f"/old/{name}", api=name) for name in names]):
        for name in names:
            eventually(lambda name=name: cluster.get(f"/old/{name}/ping").status == 200)
            for answer in (
                cluster.post(f"/old/{name}", {"in": [1, 2]}),
                cluster.invoke(name, {"in": [1, 2]}),
            ):
                assert answer.json == {"out": [2, 4]}, name
        assert "model_signature" in cluster.get("/old/onnx-12").json
        assert "model_metadata" in cluster.get("/models/handler/invoke/info").json


def test_threads_batching_private_files_and_metrics(cluster, tmp_path):
    code = """
        import threading
        class PythonPredictor:
            def __init__(self, config, metrics_client):
                self.meeting = threading.Barrier(3)
                open("/tmp/model.pkl", "w").write(config["word"])
                metrics_client.increment("built.once", tags={"word": config["word"]})
            def predict(self, payload):
                if isinstance(payload, list):
                    return [[len(payload), open("/tmp/model.pkl").read()]] * len(payload)
                self.meeting.wait(30)
                return open("/tmp/model.pkl").read()
    """
    threaded = cortex.predictor("threaded", threads_per_process=3, config={"word": "one"})
    threaded["monitoring"] = {"model_type": "classification"}
    batched = cortex.predictor(
        "batched",
        config={"word": "two"},
        server_side_batching={"max_batch_size": 3, "batch_interval": "30s"},
    )
    cortex.project(tmp_path, [threaded, batched], {"p.py": code})
    with (
        cluster.serving(*[model(name, tmp_path, api=name) for name in ("threaded", "batched")]),
        ThreadPoolExecutor(3) as pool,
    ):
        assert (
            list(pool.map(lambda _: cluster.invoke("threaded", {}).text, range(3))) == ["one"] * 3
        )
        assert (
            list(pool.map(lambda _: cluster.invoke("batched", {}).json, range(3)))
            == [[3, "two"]] * 3
        )
        wanted = [
            r'ray_user_built_once_total\{.*word="two"',
            r'ray_user_predicted_class_total\{.*class="one".*\} 3',
        ]
        eventually(
            lambda: all(re.search(each, cluster.metrics()) for each in wanted),
            60,
        )


@pytest.fixture(scope="module")
def jobs(cluster, tmp_path_factory):
    api = cortex.predictor(kind="BatchAPI", config={"nested": {"a": 1, "b": 1}})
    api["compute"] = {"cpu": 1}
    folder = cortex.project(tmp_path_factory.mktemp("batch"), [api], {"p.py": WORKER})
    with cluster.serving(model("jobs", folder, "/jobs")):
        eventually(lambda: cluster.get("/jobs/ping").status == 200)
        yield cluster


class Job:
    def __init__(self, client, folder, config=None, **fields):
        self.client, self.out = client, folder / "out"
        submission = {"workers": 1, "config": {"out": str(self.out), **(config or {})}, **fields}
        self.url = f"/jobs?jobID={client.post('/jobs', submission).json['job_id']}"

    def ended(self):
        return eventually(
            lambda: (status := self.client.get(self.url).json["job_status"])["end_time"] and status
        )

    @property
    def notes(self):
        return (
            [json.loads(line) for line in self.out.read_text().splitlines()]
            if self.out.exists()
            else []
        )


def items(*values, size=1):
    return {"item_list": {"items": list(values), "batch_size": size}}


def test_a_killed_worker_loses_no_batch_and_the_job_completes_once(jobs, tmp_path):
    # The cluster has room for fewer workers than this, and the job must end all the same.
    job = Job(
        jobs, tmp_path, {"nested": {"b": 2}}, workers=3, **items(1, "die", 3, 4, 5, 6, 7, size=2)
    )
    status = job.ended()
    assert (status["status"], status["batch_metrics"]["succeeded"]) == ("status_succeeded", 4)
    assert sorted(job.notes[:-1], key=str) == [[1, "die"], [3, 4], [5, 6], [7]]
    assert job.notes[-1] == {"done": 4, "nested": {"a": 1, "b": 2}}


def test_files_on_s3_and_retries(jobs, tmp_path, s3):
    s3.put_object(Bucket="models", Key="retried/a.json", Body=b'1\r\n2\n\n{"n": 3}')
    s3.put_object(Bucket="models", Key="retried/b.json", Body=b'4\n"bad"\n')
    files = {"s3_paths": ["s3://models/retried/"], "batch_size": 2}
    job = Job(
        jobs,
        tmp_path,
        delimited_files=files,
        sqs_dead_letter_queue={"arn": "x", "max_receive_count": 3},
    )
    status = job.ended()
    assert (status["status"], status["batch_metrics"]["failed"]) == (
        "status_completed_with_failures",
        3,
    )
    assert job.notes[:-1] == [[1, 2], [{"n": 3}, 4]]
    job.out.unlink()
    Job(jobs, tmp_path, file_path_lister=files).ended()
    assert job.notes[0] == ["s3://models/retried/a.json", "s3://models/retried/b.json"]


def test_jobs_that_cannot_run_say_why(jobs, tmp_path, s3):
    status = Job(jobs, tmp_path, {"refuse": True}, **items(1)).ended()
    assert (status["status"], "cannot start" in status["error"]) == ("status_worker_error", True)
    nothing = {"s3_paths": ["s3://models/absent"], "batch_size": 1}
    assert (
        Job(jobs, tmp_path, file_path_lister=nothing).ended()["status"] == "status_enqueue_failed"
    )
    assert Job(jobs, tmp_path, timeout=1, **items("hang")).ended()["status"] == "status_timed_out"
    assert jobs.get("/jobs?jobID=0").status == 400


def test_a_job_outlives_the_replica_that_took_it_and_can_be_stopped(jobs, tmp_path):
    job = Job(jobs, tmp_path, **items("hang", 2))
    (worker,) = eventually(lambda: job.notes)
    (replica,) = jobs.process.all_titled("ServeReplica:jobs:")
    replica.kill()
    url = job.url.replace("/jobs", "/models/jobs/invoke")
    status = eventually(
        lambda: (answer := jobs.get(url)).status == 200 and answer.json["job_status"]
    )
    assert (status["status"], status["batches_in_queue"], status["worker_counts"]["running"]) == (
        "status_running",
        1,
        1,
    )
    assert "stopped job" in jobs.send("DELETE", url).json["message"]
    assert jobs.get(url).json["job_status"]["status"] == "status_stopped"
    eventually(lambda: not psutil.pid_exists(worker))
    assert job.notes == [worker]
