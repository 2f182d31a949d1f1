import os
import tarfile
import zipfile

import pytest
from rehost import sources
from rehost.sources import SourceError, cache, layout
from support import tar, write

LIMIT = 10**9


def fetch(path, limit=LIMIT):
    return sources.fetch(str(path), {}, limit)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def link(target, kind=tarfile.SYMTYPE):
    def edit(entry):
        entry.type, entry.linkname = kind, target

    return edit


def test_litter_is_dropped_and_one_top_folder_is_entered(tmp_path):
    files = ["./m/code/inference.py", "./._m", "m/code/._inference.py", "__MACOSX/x", ".DS_Store"]
    files.append("m/code/.ipynb_checkpoints/inference-checkpoint.py")
    folder = fetch(tar(tmp_path / "a.tar.gz", dict.fromkeys(files, "x")))
    assert listing(layout.unwrap(folder, ["code"])) == ["code/inference.py"]


@pytest.mark.parametrize("name", ["a.zip", "a.mar", "named-wrongly.tar.gz"])
def test_zip_files(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as zipped:
        zipped.writestr("code\\inference.py", "x")
    assert listing(fetch(tmp_path / name)) == ["code/inference.py"]


@pytest.mark.parametrize(
    "files",
    [
        {"../outside": "x"},
        {"a/../../outside": "x"},
        {"up": link("../..")},
        {"up": link("/")},
        {"a/b": link(".."), "c": link("a/b/..")},
        {"hard": link("../outside", tarfile.LNKTYPE)},
    ],
)
def test_nothing_leaves_the_folder(tmp_path, files):
    with pytest.raises(SourceError, match="outside the archive"):
        fetch(tar(tmp_path / "a.tar.gz", files))
    assert not list(cache.folder().rglob("outside"))


def test_nothing_is_written_through_a_link(tmp_path):
    with pytest.raises(SourceError):
        fetch(tar(tmp_path / "a.tar.gz", {"door": link(str(tmp_path)), "door/planted": "x"}))
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize("target", ["w/a", "../outside", "/etc/passwd"])
def test_a_zips_links_stay_inside(tmp_path, target):
    entry = zipfile.ZipInfo("b")
    entry.external_attr = 0o120777 << 16
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(entry, target)
        zipped.writestr("w/a", "1")
    if target == "w/a":
        assert (fetch(tmp_path / "a.zip") / "b").read_text() == "1"
    else:
        with pytest.raises(SourceError, match="outside the archive"):
            fetch(tmp_path / "a.zip")


def test_an_archive_without_an_ending_is_known_by_its_content(tmp_path):
    assert listing(fetch(tar(tmp_path / "download", {"v": "1"}))) == ["v"]


def test_links_inside_work(tmp_path):
    files = {"w/a": "1", "b": link("w/a"), "c": link("w/a", tarfile.LNKTYPE)}
    folder = fetch(tar(tmp_path / "a.tar.gz", files))
    assert (folder / "b").read_text() == (folder / "c").read_text() == "1"


def test_the_size_limit_is_named(tmp_path):
    with pytest.raises(SourceError, match="max_unpacked_gb"):
        fetch(tar(tmp_path / "a.tar.gz", {"zeros": bytes(3_000_000)}), 2_000_000)


@pytest.mark.parametrize("kept", [0, 100, -4])
def test_a_truncated_archive_is_refused_and_a_repaired_one_loads(tmp_path, kept):
    path = tar(tmp_path / "a.tar.gz", {"weights": os.urandom(5000)})
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    with pytest.raises(SourceError, match="truncated"):
        fetch(path)
    path.write_bytes(whole)
    assert (fetch(path) / "weights").stat().st_size == 5000


def test_the_cache_notices_a_change_and_keeps_a_version_in_use(tmp_path):
    first = fetch(tar(tmp_path / "a.tar.gz", {"v": "1"}))
    assert fetch(tmp_path / "a.tar.gz") == first
    second = fetch(tar(tmp_path / "a.tar.gz", {"v": "2"}))
    assert [(folder / "v").read_text() for folder in (first, second)] == ["1", "2"]


def test_what_a_killed_fetch_left_is_never_served(tmp_path):
    path = tar(tmp_path / "a.tar.gz", {"v": "1"})
    home = write(
        cache.folder("sources", cache.digest(str(path))), {"partial/half": "x", "old/v": "0"}
    )
    folder = fetch(path)
    assert listing(folder) == ["v"]
    assert list(home.iterdir()) == [folder]


def test_a_missing_path_and_an_unknown_scheme_say_what_to_do(tmp_path):
    with pytest.raises(SourceError, match="must exist on every node.*s3://"):
        fetch(tmp_path / "nothing")
    with pytest.raises(SourceError, match="gs://"):
        fetch("gs://bucket/model")


def test_bzip2_at_any_level(tmp_path):
    with tarfile.open(tmp_path / "m.tar.bz2", "w:bz2", compresslevel=6) as packed:
        packed.add(__file__, "a.py")
    assert (sources.fetch(str(tmp_path / "m.tar.bz2"), {}, 10**6) / "a.py").exists()
