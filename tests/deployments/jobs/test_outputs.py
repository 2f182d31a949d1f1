"""A transform's outputs belong to its inputs, through edits, failures and kills. Without Ray."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from rehost.configs import ConfigError
from rehost.configs.transform import Transform
from rehost.deployments.jobs.transform import files, locking, outputs, reading
from rehost.deployments.jobs.transform.job import complete
from rehost.deployments.jobs.transform.writing import Writer
from rehost.sources import SourceError, places
from support import eventually, write
from support.faulty_s3 import FaultyS3

_prefixes = count()


def answer(model, content):
    """The model `2` fails on a 2."""
    if model.encode() not in content:
        return b"".join(model.encode() + b":" + line for line in content.splitlines(True))


def run(source, target, model="m", during=lambda piece: None, force=False, **settings):
    """The whole job, with `answer` in place of Ray and a model."""
    job = Transform.parse(
        {"input": str(source), "output": str(target), "split_type": "Line"} | settings
    )

    def score(todo, output):
        writer = Writer(todo, job, output, lambda _: None)
        try:
            for parcel in reading.parcels(todo, job, 4):
                for piece in parcel:
                    during(piece)
                    if (data := answer(model, piece.data)) is None:
                        piece.failure = "The model failed.", 1, 1
                    piece.data = data or b""
                    writer.add([piece])
        finally:
            writer.close()
        return writer.result

    return complete(files.listed(job), places.at(job.output), model, score, force)


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.glob("[!.]*")}


@pytest.fixture
def folders(tmp_path):
    return write(tmp_path / "in", {"a": "1\n", "b": "2\n"}), tmp_path / "out"


class Prefix:
    def __init__(self, client):
        self._client, self._key = client, f"transform-{next(_prefixes)}"

    def __truediv__(self, key):
        return f"s3://models/{self._key}/{key}"

    def put(self, objects):
        for key, body in objects.items():
            self._client.put_object(Bucket="models", Key=f"{self._key}/{key}", Body=body)

    def read(self, folder):
        start = f"{self._key}/{folder}/"
        listed = self._client.list_objects_v2(Bucket="models", Prefix=start).get("Contents", [])
        return {
            name: self._client.get_object(Bucket="models", Key=each["Key"])["Body"].read()
            for each in listed
            if (name := each["Key"].removeprefix(start))[0] != "."
        }


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("rehost.sources.places.lease.RENEW_S", 0.1)
    prefix = Prefix(s3)
    prefix.put({"in/a": b"1\n", "in/b": b"2\n"})
    return prefix


@pytest.fixture
def storage(bucket):
    with FaultyS3() as proxy:
        yield proxy


def test_content_decides_what_is_skipped_and_time_does_not(folders, tmp_path):
    source, target = folders
    older = write(tmp_path, {"older": "7\n"}) / "older"
    os.utime(older, (1, 1))
    run(source, target)
    older.rename(source / "a")
    (source / "b").touch()
    summary = run(source, target)
    assert (summary.skipped, contents(target)) == (1, {"a.out": b"m:7\n", "b.out": b"m:2\n"})
    assert run(source, target, force=True).skipped == 0


def test_an_output_that_was_replaced_or_removed_is_redone(folders):
    source, target = folders
    run(source, target)
    (target / "a.out").rename(target / "b.out")
    assert run(source, target).skipped == 0
    assert contents(target) == {"a.out": b"m:1\n", "b.out": b"m:2\n"}


def test_a_file_that_fails_under_a_new_model_has_no_output(folders):
    run(*folders)
    assert list(run(*folders, model="2").failures) == ["b"]
    assert contents(folders[1]) == {"a.out": b"2:1\n"}


def test_a_model_that_does_not_load_leaves_the_outputs(folders):
    def fail_to_load(_):
        raise SourceError("no weights")

    run(*folders)
    with pytest.raises(SourceError):
        run(*folders, model="n", during=fail_to_load)
    assert run(*folders).skipped == 2


def test_an_input_that_changes_during_the_job_is_redone_or_fails(folders):
    source, target = folders
    run(source, target, during=lambda _: write(source, {"a": "5\n"}))
    assert contents(target)["a.out"] == b"m:5\n"
    numbers = count()
    summary = run(source, target, "n", lambda _: write(source, {"a": f"{next(numbers)}\n"}))
    assert "keeps changing" in summary.failures["a"]
    assert contents(target) == {"b.out": b"n:2\n"}


def test_only_the_content_that_was_identified_can_be_read(folders, bucket):
    for source in (folders[0], bucket / "in/"):
        job = Transform.parse({"input": str(source), "output": "unused"})
        known = list(map(files.identified, files.listed(job)))
        write(folders[0], {"a": "5\n"}) if source is folders[0] else bucket.put({"in/a": b"5\n"})
        pieces = [piece for parcel in reading.parcels(known, job, 99) for piece in parcel]
        assert [piece.data for piece in pieces if not piece.failure] == [b"2\n"]


def test_files_that_failed_are_tried_last(folders):
    source, target = folders
    run(source, target, model="1")
    write(source, {"c": "3\n"})
    seen = []
    run(source, target, "1", lambda piece: seen.append(piece.data))
    assert seen == [b"3\n", b"1\n"]


def test_a_job_that_stops_early_leaves_no_old_output(folders):
    def give_up(piece):
        piece.failure, piece.stops_job = ("It crashed.", 0, 0), True

    run(*folders)
    summary = run(*folders, model="n", during=give_up)
    assert (summary.failures, summary.untried) == ({"a": ": It crashed."}, 1)
    assert contents(folders[1]) == {}


def test_outputs_of_files_that_are_gone_stay_and_are_counted(folders):
    source, target = folders
    run(source, target)
    (source / "b").unlink()
    assert (run(source, target).others, run(source, target, "n").others) == (0, 1)
    assert contents(target) == {"a.out": b"n:1\n", "b.out": b"m:2\n"}


@pytest.mark.parametrize(
    "record",
    [
        '{"version": 1, "job": "m"}',
        '{"version": 3, "files": {}}',
        '{"version": 2, "files": {"a": {}, "b": 7}}',
        '{"version": 2, "fi',
        "[]",
    ],
)
def test_a_record_of_another_release_or_a_damaged_one_is_redone(folders, record):
    source, target = folders
    write(target, {files.RECORD: record})
    write(target, {"a.out": "stale", "b.out": "stale"})
    assert run(source, target).skipped == 0
    assert contents(target) == {"a.out": b"m:1\n", "b.out": b"m:2\n"}
    assert json.loads((target / files.RECORD).read_text())["version"] == 2
    assert run(source, target).skipped == 2


def test_one_jobs_output_is_the_next_ones_input(folders, bucket, tmp_path):
    twice = {"a.out.out": b"n:m:1\n", "b.out.out": b"n:m:2\n"}
    run(*folders)
    write(folders[1], {".0123456789ab.partial": "left by a kill", files.LOCK: ""})
    run(folders[1], tmp_path / "next", "n")
    assert contents(tmp_path / "next") == twice
    run(bucket / "in", bucket / "out")
    run(bucket / "out", bucket / "out2", "n")
    assert run(bucket / "out", bucket / "out2", "n").skipped == 2
    assert bucket.read("out2") == twice


def test_a_job_does_not_read_its_own_outputs(folders, bucket):
    source = folders[0]
    for pair in [(source, source), (bucket / "in/a", bucket / "in")]:
        written = len(run(*pair).records)
        again = run(*pair)
        assert (again.skipped, again.records) == (written, {})


def test_an_s3_input_is_a_plain_key_prefix(bucket):
    def names(start):
        job = Transform.parse({"input": bucket / start, "output": "unused"})
        return sorted(file.name for file in files.listed(job))

    bucket.put({"day/a": b"1", "day.csv": b"1", "day2/b": b"1", "day": b"", "da": b"1"})
    assert names("day") == ["a", "day.csv", "day2/b"]
    assert (names("day/"), names("day.csv")) == (["a"], ["day.csv"])
    bucket.put({"day/day.csv": b"2"})
    with pytest.raises(ConfigError, match=r"both give day\.csv\.out"):
        names("day")


@pytest.mark.parametrize("compression", ["None", "Gzip"])
def test_an_interrupted_read_resumes(bucket, storage, compression):
    content = random.Random(0).randbytes(1_200_000).hex("\n", 500).encode()
    bucket.put({"large": gzip.compress(content, 1) if compression == "Gzip" else content})
    resets = storage.reset("GET", "/large$", after=300_000, times=3)
    summary = run(bucket / "large", bucket / "out", compression_type=compression)
    assert (summary.failures, resets.hits) == ({}, 3)
    assert bucket.read("out") == {"large.out": answer("m", content)}
    assert any("range" in call.headers for call in storage.calls)


def test_no_right_to_list_or_delete_the_output_is_needed(bucket, storage):
    storage.deny("LIST", "/out")
    storage.deny("DELETE")
    missing = storage.deny("GET HEAD", r"/out/(\w\.out|.*json)")  # S3 then answers 403, not 404.
    assert run(bucket / "in/", bucket / "out").failures == {}
    missing.lift()
    run(bucket / "in/", bucket / "out")
    assert run(bucket / "in/", bucket / "out").skipped == 2
    failures = run(bucket / "in/", bucket / "out", "2").failures
    assert (list(failures), "Remove its old output" in failures["b"]) == (["b"], True)
    storage.heal()
    run(bucket / "in/", bucket / "out", "2")
    assert bucket.read("out") == {"a.out": b"2:1\n"}


def test_a_second_job_is_refused_while_the_first_runs(folders, bucket):
    for pair in (folders, (bucket / "in/", bucket / "out")):

        def second(_, pair=pair):
            with pytest.raises(locking.OutputInUse, match="Another job"):
                run(*pair, model="n")

        assert len(run(*pair, during=second).records) == 2
        assert run(*pair).skipped == 2


def test_a_killed_jobs_lock_on_a_folder_is_free_at_once(folders):
    code = f"""if True:
        from rehost.deployments.jobs.transform import locking
        from rehost.sources import places
        with locking.held(places.at({str(folders[1])!r})):
            print(flush=True)
            input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(locking.OutputInUse):
            run(*folders)
        first.send_signal(signal.SIGKILL)
    assert len(run(*folders).records) == 2


def test_a_job_that_was_cut_off_loses_its_lease_and_writes_no_more(bucket, storage, monkeypatch):
    monkeypatch.setattr(locking, "EXPIRY_S", 1.0)
    place = places.at(bucket / "out")
    with locking.held(place) as check:
        # A renewal whose reply is lost is no loss of the lease.
        lost = storage.reset("PUT", "lock$", after=0, times=1)
        calls = eventually(lambda: lost.hits and len(storage.calls))
        eventually(lambda: len(storage.calls) > calls + 5)
        check()
        stall = storage.stall("PUT", "lock$", times=1)
        eventually(lambda: stall.hits)
        assert len(run(bucket / "in/", bucket / "out").records) == 2
        storage.heal()
        with pytest.raises(locking.OutputInUse):
            check()


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step, monkeypatch):
    """From that step of a write on, nothing more reaches the disk, as if the process had died."""
    steps, lock = count(), threading.Lock()

    def mortal(call):
        def step_or_die(*values, **named):
            with lock:
                if next(steps) >= step:
                    raise Killed
                return call(*values, **named)

        return step_or_die

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_SAVE_EVERY_S", 0.001)
        patch.setattr(threading, "excepthook", lambda _: None)
        patch.setattr(os, "fsync", mortal(lambda _: None))
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        yield


def require_fresh(source, target, model):
    summary = run(source, target, model)
    wanted = {name: answer(model, content) for name, content in contents(source).items()}
    found = contents(target)
    assert {name: found.get(f"{name}.out") for name in wanted} == wanted
    assert set(summary.failures) == {name for name in wanted if wanted[name] is None}
    assert run(source, target, model).skipped == len(wanted) - len(summary.failures)


@pytest.mark.parametrize("then", ["m", "2"])
def test_a_kill_at_each_step_of_a_write(folders, monkeypatch, then):
    for step in count():
        run(*folders)
        try:
            with killed_at(step, monkeypatch):
                run(*folders, model="2")
        except Killed:
            assert set(contents(folders[1]).values()) <= {b"m:1\n", b"m:2\n", b"2:1\n"}
            require_fresh(*folders, then)
        else:
            break
    assert step > 8


@pytest.mark.parametrize("seed", range(12))
def test_no_output_is_stale_after_any_sequence_of_events(folders, monkeypatch, seed):
    (source, target), chance, model = folders, random.Random(seed), "m"

    def change():
        """Contents recur and times stand still, which is what would mislead a record."""
        path, other = (source / name for name in chance.sample("abcd", 2))
        event = chance.choice(["edit", "edit", "move", "swap outputs"])
        if event == "move" and path.exists():
            path.rename(other)
        elif event == "swap outputs" and (target / f"{path.name}.out").exists():
            (target / f"{path.name}.out").rename(target / f"{other.name}.out")
        else:
            edit(path)

    def edit(path):
        path.write_text("".join(f"{chance.randrange(4)}\n" for _ in range(chance.randrange(3))))
        os.utime(path, (1, 1))

    def edit_at_times(_):
        if chance.random() < 0.15:
            edit(source / chance.choice("abcd"))

    for _ in range(30):
        event = chance.choice(["change", "change", "model", "kill", "kill", "check"])
        if event == "change":
            change()
        elif event == "model":
            model = chance.choice("m123")
        elif event == "kill":
            with suppress(Killed), killed_at(chance.randrange(25), monkeypatch):
                run(source, target, model, edit_at_times, batch_strategy="SingleRecord")
        else:
            require_fresh(source, target, model)
    require_fresh(source, target, model)
