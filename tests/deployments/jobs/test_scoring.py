"""What a transform does when a real worker fails or crashes. Without Ray."""

import pytest
from rehost.configs.transform import Transform
from rehost.deployments.jobs.transform.scoring import Piece, Scorer
from support import CSV, write

MODEL = """
import csv, os
def model_fn(folder): return os.environ["READS"]
def transform_fn(reads, body, kind, accept):
    lines = body.splitlines()
    if "crash" in lines: os._exit(1)
    if len(lines) > 50: raise ValueError("too many rows")
    if reads == "header":
        lines = [row["x"] for row in csv.DictReader(lines)]
        if not lines: raise ValueError("no rows")
    return "".join(f"{int(line)}\\n" for line in lines), "text/csv"
"""


@pytest.fixture
def scorer(spawn, tmp_path):
    def start(reads="rows", **settings):
        model = spawn(
            write(tmp_path, {"code/inference.py": MODEL}), env={"READS": reads}, workers=1
        )
        given = {"input": "in", "output": "out", "content_type": CSV, "split_type": "Line"}
        made = Scorer([model.running], Transform.parse(given | settings))

        def score(*files, first=0, parcel=0):
            pieces = [
                Piece(number, "\n".join(map(str, lines)).encode())
                for number, lines in enumerate(files, first)
            ]
            model.run(made.score(pieces, parcel)).result(100)
            return pieces

        return score, model.running.pool

    return start


@pytest.mark.parametrize("reads", ["rows", "header"])
def test_the_error_names_the_real_line(scorer, reads):
    score, _ = scorer(reads)
    start = ["x"] if reads == "header" else []
    bad_lines = range(len(start) + 1, 13)
    files = [[*start, *[1] * (n - 1 - len(start)), "seven", 2, "eight", 3] for n in bad_lines]
    for line, piece in zip(bad_lines, score(*files), strict=True):
        assert ("'seven'" in piece.failure[0], *piece.failure[1:]) == (True, line, line)


def test_a_parcel_that_comes_late_is_not_failed_for_a_later_one(scorer):
    score, _ = scorer()
    assert score(["seven"], parcel=2)[0].failure
    assert score([5], parcel=3)[0].failure[0] == "An earlier part of it failed."
    assert score([5], parcel=1)[0].data == b"5\n"


def test_no_line_is_blamed_for_the_size_of_its_request(scorer):
    message, *lines = scorer()[0](range(80))[0].failure
    assert ("too many rows" in message, lines) == (True, [1, 51])


def test_a_record_that_crashes_the_model_fails_its_file_alone(scorer):
    bad, good = scorer(max_retries=1)[0]([1, 2, "crash", *range(40)], [5])
    assert (bad.failure[1:], bad.stops_job, good.data) == ((3, 3), False, b"5\n")


def test_a_model_that_crashes_on_every_record_stops_with_the_file(scorer):
    score, pool = scorer(max_retries=1)
    assert score(["crash"] * 5000)[0].failure[1:] == (1, 1)
    assert (bool(score(["crash"] * 5000)[0].failure), pool.restarts) == (True, 3)


def test_single_records_do_not_each_wait_for_a_crash(scorer):
    score, pool = scorer(batch_strategy="SingleRecord")
    assert (score(["crash"] * 5000)[0].failure[1:], pool.restarts <= 9) == ((1, 1), True)


def test_records_that_share_a_failed_batch_are_not_blamed(spawn, tmp_path):
    code = """
        def handle(data, context):
            return data and [str(int(bytes(each["body"]))) for each in data]
    """
    manifest = '{"runtime": "python", "model": {"modelName": "m", "handler": "service:handle"}}'
    folder = write(tmp_path, {"service.py": code, "MAR-INF/MANIFEST.json": manifest})
    model = spawn(folder, workers=1, batch={"max_size": 8})
    job = {"input": "in", "output": "out", "split_type": "Line", "batch_strategy": "SingleRecord"}
    pieces = [Piece(0, b"1\n2\nseven\n4\n"), Piece(1, b"5\n6\n")]
    model.run(Scorer([model.running], Transform.parse(job)).score(pieces)).result(100)
    message, *lines = pieces[0].failure
    assert ("seven" in message, lines, pieces[1].data) == (True, [3, 3], b"56")


def test_it_stops_the_job_once_it_has_crashed_on_several_files(scorer):
    score, pool = scorer(batch_strategy="SingleRecord")
    pieces = score(*[["crash"] * 5] * 200)
    assert all(piece.failure for piece in pieces)
    assert (pieces[-1].stops_job, pool.restarts <= 9) == (True, True)
    assert "process ended" in pieces[-1].failure[0]
