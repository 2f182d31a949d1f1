import io
import os

import pytest
from rehost.sources import Outage, places
from rehost.sources.errors import NoCredentials
from support.faulty_s3 import FaultyS3


def test_a_place_that_found_no_credentials_looks_again(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    place = places.at("s3://models/places")
    with pytest.raises(NoCredentials, match="Unable to locate credentials"):
        place.write("a", io.BytesIO(b"1"))
    (tmp_path / "credentials").write_text("[default]\naws_access_key_id=a\naws_secret_access_key=b")
    place.write("a", io.BytesIO(b"1"))
    assert place.read("a") == b"1"


def test_a_read_that_breaks_off_resumes_for_as_long_as_it_advances(s3, monkeypatch):
    monkeypatch.setattr("rehost.sources.places.body._RESUME_PAUSES_S", (0, 0))
    content = os.urandom(600_000)
    s3.put_object(Bucket="models", Key="places/long", Body=content)
    with FaultyS3() as storage:
        fault = storage.reset("GET", after=70_000)
        assert places.at("s3://models/places").read("long") == content
        assert fault.hits > 3
        fault.after = 0
        with pytest.raises(Outage):
            places.at("s3://models/places").read("long")


def test_a_read_does_not_resume_in_another_version(s3):
    s3.put_object(Bucket="models", Key="places/changing", Body=b"old" * 100)
    with FaultyS3() as storage:
        storage.reset("GET", after=10, times=1)
        with places.at("s3://models/places").open("changing") as body:
            s3.put_object(Bucket="models", Key="places/changing", Body=b"new" * 100)
            with pytest.raises(Outage, match="PreconditionFailed"):
                body.read()


def test_a_swap_writes_only_over_what_it_expects(s3):
    bucket = places.at("s3://models")
    first = bucket.swap("places/lock", b"1", None)
    assert bucket.swap("places/lock", b"2", None) is None
    assert (
        bucket.swap("places/lock", b"3", first) == places.at("s3://models").find("places/lock").etag
    )
    assert (bucket.swap("places/lock", b"4", first), bucket.read("places/lock")) == (None, b"3")


@pytest.mark.parametrize(("is_private", "modes"), [(True, {0o700, 0o600}), (False, {0o755, 0o644})])
def test_who_may_read_a_folder(tmp_path, is_private, modes):
    umask = os.umask(0o022)
    try:
        places.at(str(tmp_path / "a/b"), is_private=is_private).write("c/d", io.BytesIO())
    finally:
        os.umask(umask)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*")} == modes
