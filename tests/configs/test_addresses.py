import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.configs import Address


@given(st.text())
def test_an_s3_key_is_kept_as_it_is_written(key):
    parsed = Address(f"s3://bucket/{key}")
    assert (parsed.is_s3, parsed.is_local) == (True, False)
    assert (parsed.bucket, parsed.key) == ("bucket", key)


@pytest.mark.parametrize(("ending", "revision"), [("", ""), ("@refs/pr/1", "refs/pr/1")])
def test_a_hub_address_may_name_a_revision(ending, revision):
    parsed = Address(f"hf://owner/name{ending}")
    assert (parsed.is_hub, parsed.repository, parsed.revision) == (True, "owner/name", revision)


@pytest.mark.parametrize("path", ["", "s3", "hf", "s3:/a", "/a@b", "~/models"])
def test_text_without_a_scheme_is_a_local_path(path):
    parsed = Address(path)
    assert (parsed.is_local, parsed.is_s3, parsed.is_hub, parsed.path) == (True, False, False, path)
