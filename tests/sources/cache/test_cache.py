import errno
import os
import subprocess
import sys
from textwrap import dedent

import pytest
from rehost.sources import cache
from rehost.sources.errors import SourceError
from support import REPOSITORY, tar


@pytest.fixture(autouse=True)
def _room_for_three(monkeypatch, tmp_path):
    monkeypatch.setenv("REHOST_CACHE", str(tmp_path))
    monkeypatch.setenv("REHOST_CACHE_MAX_GB", "0.0035")
    monkeypatch.setattr(cache.entries, "_held", {})


def get(name):
    return cache.cached(name, "1", lambda folder: (folder / "weights").write_bytes(bytes(10**6)))


def kept(names):
    return "".join(name for name in names if cache.place(name, "1").exists())


def test_what_has_gone_unused_for_longest_leaves_first():
    for name in "abcade":
        get(name)
        cache.release()
    assert kept("abcde") == "ade"


def test_what_is_in_use_stays_even_past_the_limit():
    for name in "abcde":
        get(name)
    assert kept("abcde") == "abcde"
    cache.release()
    get("f")
    assert kept("abcdef") == "def"


def test_downloads_and_an_earlier_releases_folders_count_too():
    cache.place("a", "1").mkdir(parents=True)
    (cache.place("a", "1") / "weights").write_bytes(bytes(10**6))
    with cache.downloads() as folder:
        (wheel := folder / "wheel").write_bytes(bytes(3 * 10**6))
        get("b")
        assert (kept("ab"), wheel.exists()) == ("b", True)
    get("c")
    assert (kept("abc"), wheel.exists()) == ("bc", False)


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("REHOST_CACHE_MAX_GB", "10GB")
    with pytest.raises(SourceError, match="REHOST_CACHE_MAX_GB is '10GB'"):
        get("a")


def test_a_folder_is_replaced_only_once_its_successor_is_whole():
    def offline(folder):
        raise SourceError("No network.")

    folder = get("a")
    with pytest.raises(SourceError):
        cache.cached("a", "1", offline, is_sound=lambda _: False)
    assert (folder / "weights").exists()
    cache.cached("a", "1", lambda at: (at / "new").touch(), is_sound=lambda _: False)
    assert [path.name for path in folder.iterdir()] == ["new"]


def test_a_new_version_does_not_remove_an_earlier_one():
    first = get("a")
    cache.release()
    cache.cached("a", "2", lambda folder: None)
    assert cache.find("a", first.name) == first


@pytest.mark.parametrize("ending", ["deleted", "node stopped"])
def test_what_a_deployed_model_needs_stays_with_no_process_to_hold_it(ending):
    def fill(names):
        for name in names:
            cache.release()
            get(name)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as node:
        get("a")
        cache.pin("churn", node.pid)
        cache.unpin_all_but(lambda: ["churn"], node.pid)
        fill("bcde")
        assert kept("abcde") == "ade"
        if ending == "deleted":
            cache.unpin_all_but(list, node.pid)
        else:
            node.communicate()
        fill("f")
        assert kept("adef") == "def"


def test_a_models_previous_revision_stays_however_many_replicas_start():
    def start_replica(*names):
        for name in names:
            get(name)
        cache.pin("churn", os.getpid())
        cache.release()

    for names in ("a", "b", "cd", "c", "cd"):
        start_replica(*names)
    get("e")
    assert kept("abcde") == "bcde"


def on_a_small_disk(folder, code):
    """Runs `code` in `folder`, with the cache on a disk of 16 MB and its limit far above that."""
    (disk := folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m none "$REHOST_CACHE" && exec "$0" -c "$1"'
    own = {
        "REHOST_CACHE": str(disk),
        "REHOST_CACHE_MAX_GB": "50",
        "PYTHONPATH": str(REPOSITORY / "tests"),
    }
    command = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        script,
        sys.executable,
        dedent(code),
    ]
    run = subprocess.run(command, cwd=folder, env=os.environ | own, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_full_disk_loses_what_is_unused_and_says_when_nothing_is(tmp_path):
    for name, megabytes in zip("abcdez", [5, 5, 5, 5, 5, 20], strict=True):
        tar(tmp_path / f"{name}.tar.gz", {"weights": bytes(megabytes << 20)})
    code = """
        import contextlib, pytest
        from rehost.sources import cache, fetch
        get = lambda name: fetch(f"{name}.tar.gz", {}, 10**9)
        pinned = get("a")
        cache.pin("model", 1)
        for name in "bcd":
            cache.release()
            assert (get(name) / "weights").stat().st_size == 5 << 20
        cache.release()
        with contextlib.suppress(OSError), open(cache.folder() / "another's", "wb", 0) as file:
            while True: file.write(bytes(4096))
        held = get("e")
        with pytest.raises(cache.DiskFull, match="No space left.*REHOST_CACHE"):
            get("z")
        assert pinned.exists() and held.exists()
    """
    on_a_small_disk(tmp_path, code)


def test_on_a_full_disk_a_multi_model_replica_unloads_to_serve_every_archive(tmp_path):
    script = (
        "def model_fn(d): return open(d + '/name').read()\ndef transform_fn(m, b, c, a): return m"
    )
    for name in "abcd":
        files = {"inference.py": script, "name": name, "weights": bytes(2 << 20)}
        tar(tmp_path / f"models/{name}.tar.gz", files)
    code = """
        import os
        from support.workers import spawned_collection
        with spawned_collection(os.path.abspath("models")) as models:
            for name in "abcdabcd":
                answer = models("1", headers={"x-amzn-sagemaker-target-model": f"{name}.tar.gz"})
                assert answer.text == name, answer.text
            assert len(models.description["multiModel"]["loaded"]) < 4
    """
    on_a_small_disk(tmp_path, code)


def test_an_install_that_never_fits_ends():
    tries = []

    def install(folder):
        tries.append(folder)
        assert len(tries) < 10
        with cache.downloads() as downloads:
            (downloads / "wheel").write_bytes(bytes(1000))
        raise SourceError("Failed to extract torch: No space left on device (os error 28).")

    with pytest.raises(cache.DiskFull, match="nothing unused left"):
        cache.cached("environment", "1", install)


def test_another_full_disk_costs_the_cache_nothing():
    def write():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/dev/shm/tensor")

    get("a")
    cache.release()
    with pytest.raises(OSError, match="/dev/shm/tensor"):
        cache.with_room(write)
    assert kept("a") == "a"
