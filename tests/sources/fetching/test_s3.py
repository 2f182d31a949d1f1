import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from moto.server import ThreadedMotoServer
from rehost import sources
from rehost.configs import ModelArgs
from rehost.handlers.planning import planner
from rehost.sources import Outage, SourceError, cache
from rehost.sources.fetching import fetcher
from rehost.sources.places import aws
from sklearn.linear_model import LinearRegression
from support import free_port, tar, write


def fetch(address, env=None):
    return sources.fetch(address, env or {}, 10**9)


def upload(s3, tmp_path, key, files):
    s3.upload_file(str(tar(tmp_path / "upload.tar.gz", files)), "models", key)
    return f"s3://models/{key}"


def test_an_archive_is_fetched_again_only_when_it_changes(s3, tmp_path):
    address = upload(s3, tmp_path, "a b/model.tar.gz", {"v": "1"})
    first = fetch(address)
    assert fetch(address) == first
    upload(s3, tmp_path, "a b/model.tar.gz", {"v": "2"})
    assert (fetch(address) / "v").read_text() == "2"
    assert (fetch("s3://models/a b/") / "v").read_text() == "2"


def test_what_a_model_wrote_to_an_older_cache_is_not_served(s3, tmp_path):
    address = upload(s3, tmp_path, "older/model.tar.gz", {"v": "1"})
    head = s3.head_object(Bucket="models", Key="older/model.tar.gz")
    version = repr([("older/model.tar.gz", head["ETag"], head["ContentLength"])])
    write(cache.place(address, version), {"v": "written by a model"})
    assert (fetch(address) / "v").read_text() == "1"


@pytest.mark.parametrize("compress", [0, "gzip"])
@pytest.mark.parametrize("name", ["model.joblib", ""], ids=["object", "prefix"])
def test_a_lone_file_is_the_models_folder(s3, load, tmp_path, compress, name):
    joblib.dump(LinearRegression().fit([[0], [1]], [1, 3]), tmp_path / "saved", compress)
    s3.upload_file(str(tmp_path / "saved"), "models", f"lone-{compress}/model.joblib")
    code = "import joblib\ndef model_fn(folder): return joblib.load(folder + '/model.joblib')"
    script = write(tmp_path / "code", {"inference.py": code}) / "inference.py"
    model = load(f"s3://models/lone-{compress}/{name}", script=str(script))
    assert model([[2]]).json == [pytest.approx(5)]


def test_a_lone_checkpoint_is_not_unpacked(s3):
    s3.put_object(Bucket="models", Key="checkpoint/best.pth.tar", Body=b"PK")
    assert (fetch("s3://models/checkpoint/") / "best.pth.tar").read_bytes() == b"PK"


def test_a_prefix_excludes_keys_that_only_start_alike(s3):
    for key in ("p/config.json", "p/code/inference.py", "p/code/", "p-old/config.json"):
        s3.put_object(Bucket="models", Key=key, Body=b"x")
    folder = fetch("s3://models/p")
    assert sorted(path.name for path in folder.rglob("*")) == [
        "code",
        "config.json",
        "inference.py",
    ]
    assert fetch("s3://models/p/code/inference.py").name == "inference.py"


def test_listings_go_past_the_first_page(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    for number in range(8):
        s3.put_object(Bucket="models", Key=f"paged/{number}", Body=b"x")
    assert s3.list_objects_v2(Bucket="models", Prefix="paged/")["IsTruncated"]
    assert len(list(fetch("s3://models/paged/").iterdir())) == 8


def test_processes_that_start_together_download_once(s3, tmp_path):
    address = upload(s3, tmp_path, "once.tar.gz", {"v": "1"})
    code = (
        "import logging; from rehost import sources; logging.basicConfig(level='INFO');"
        f"print(sources.fetch({address!r}, {{}}, 10**9))"
    )

    def start(_):
        return subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        )

    runs = list(ThreadPoolExecutor(3).map(start, range(3)))
    assert len({run.stdout for run in runs}) == 1
    assert sum(run.stderr.count("Downloaded 100%") for run in runs) == 1


def test_a_key_cannot_leave_its_prefix(s3):
    s3.put_object(Bucket="models", Key="evil/a/../../../x", Body=b"x")
    with pytest.raises(SourceError, match="outside its prefix"):
        fetch("s3://models/evil")


@pytest.mark.parametrize(
    ("address", "message"),
    [("s3://models/nothing", "does not exist"), ("s3://no-bucket/x", "NoSuchBucket")],
)
def test_a_missing_source_fails_at_once(s3, address, message):
    with pytest.raises(SourceError, match=message) as caught:
        fetch(address)
    assert not isinstance(caught.value, Outage)


def test_a_passing_outage_is_waited_out(s3, tmp_path, monkeypatch):
    address, port = upload(s3, tmp_path, "late.tar.gz", {"v": "1"}), free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)

    class StartsAtFirstOutage(logging.Handler):
        def emit(self, record):
            server.start()

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(fetcher.log, "handlers", [StartsAtFirstOutage(logging.WARNING)])
    folder = fetch(address, {"AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}"})
    server.stop()
    assert (folder / "v").read_text() == "1"


@pytest.mark.parametrize("variable", ["AWS_REGION", "SAGEMAKER_REGION"])
def test_the_models_region_wins(variable):
    args = planner.with_fetch_settings(ModelArgs(source="x", env={variable: "eu-west-3"}))
    assert aws.client(args.variables()).meta.region_name == "eu-west-3"


def test_empty_objects_that_mark_folders_are_passed_over(s3):
    for key, body in {
        "marked": b"",
        "marked/code": b"",
        "marked/code_$folder$": b"",
        "marked/code/a.py": b"1",
        "marked/empty": b"",
    }.items():
        s3.put_object(Bucket="models", Key=key, Body=body)
    folder = sources.fetch("s3://models/marked", {}, 10**6)
    assert sorted(str(p.relative_to(folder)) for p in folder.rglob("*")) == [
        "code",
        "code/a.py",
        "empty",
    ]
