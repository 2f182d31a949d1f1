"""Which requests get a line, and what that holds."""

import asyncio
import json
import logging

import pytest
from rehost.deployments.telemetry import logs, request_log
from rehost.deployments.telemetry.figures import Figures
from rehost.deployments.telemetry.metrics import Exporter
from rehost.deployments.telemetry.outcomes import RequestOutcome
from rehost.deployments.telemetry.recorder import Recorder
from rehost.handlers import Request, secrets
from support import eventually, orders
from support.workers import Outcomes

QUOTING = """
    import json

    def model_fn(folder): pass

    def transform_fn(model, body, content_type, accept):
        row = json.loads(body)
        if "amount" in row:
            float(row["amount"])
        try:
            return {}[row["customer"]]
        except KeyError as error:
            raise ValueError(f"the customer in {row} is not known") from error
"""


def outcome(status=200, seconds=0.01, headers=None, **more):
    request = Request(b"the-body", headers or {}, "id-1")
    return RequestOutcome(request, status, seconds, {"queue": 0, "model": seconds}, **more)


@pytest.fixture
def recorded(caplog, monkeypatch):
    """Gives the lines of these outcomes, and their figures."""
    monkeypatch.setattr(logging.getLogger("rehost"), "propagate", True)
    monkeypatch.setattr(request_log, "_SUMMARY_S", 0)
    caplog.set_level(logging.INFO, "rehost")

    async def record(outcomes, exporter=None, **more):
        recorder = Recorder("m", 3, exporter or Exporter("m"), **more)
        for each in outcomes:
            recorder.ended(each)
        await asyncio.sleep(0.001)
        lines = [json.loads(each.partition("\n")[0]) for each in caplog.messages if each[0] == "{"]
        return lines, Figures.of_data(recorder.take()["figures"])

    return lambda *given, **more: asyncio.run(record(*given, **more))


def test_a_failed_request_has_one_line_with_who_and_where(recorded, monkeypatch):
    monkeypatch.setattr(secrets, "_secrets", ["hush-1234"])
    headers = {"x-amzn-sagemaker-inference-id": 'a"\nb hush-1234', "cookie": "private"}
    (line,), _ = recorded([outcome(), outcome(500, 0.25, headers, key="team", called="e")])
    assert line.pop("time") > 0
    assert line == {
        "event": "failed",
        "requestId": "id-1",
        "inferenceId": 'a"\nb ***',
        "key": "team",
        "revision": 3,
        "status": 500,
        "ms": 250,
        "stageMs": {"queue": 0, "model": 250},
        "called": "e",
    }


@pytest.mark.parametrize(
    ("usual_s", "seconds", "is_slow"),
    [(0.01, 0.9, 0), (0.01, 1.1, 1), (0.5, 4.9, 0), (0.5, 5.1, 1)],
)
def test_slow_is_over_a_second_and_ten_times_the_median(recorded, usual_s, seconds, is_slow):
    lines, _ = recorded([*[outcome(200, usual_s)] * 9, outcome(200, seconds)])
    assert [each["event"] for each in lines] == ["slow"] * is_slow


def test_a_flood_is_thinned_and_counted_and_hides_no_other_status(recorded):
    lines, figures = recorded([*[outcome(503)] * 5000, outcome(500)])
    *logged, single, summary = lines
    assert (len(logged) < 200, single["status"]) == (True, 500)
    assert len(logged) + summary["leftOut"] == figures.statuses[503] == 5000


def test_a_setting_logs_every_request(recorded):
    lines, _ = recorded([outcome(), outcome(503)] * 300, logs_all=True)
    assert [each["event"] for each in lines] == ["answered", "failed"] * 300


def test_a_failure_of_telemetry_reaches_no_request(recorded, monkeypatch, caplog):
    def broken(*_, **__):
        raise OSError("No space left")

    monkeypatch.setattr(logs, "_warned_at", {})
    monkeypatch.setattr(request_log.RequestLog, "add", broken)
    monkeypatch.setattr(Exporter, "export", broken)
    assert recorded([outcome(500)] * 3)[1].errors == 3
    assert caplog.text.count("No space left") == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"amount": "4111 1111 x"}, "could not convert string to float: '*** *** x'"),
        (
            {"customer": "Zoë", "iban": "DE89370400"},
            "the customer in {'customer': '***', '***': '***'} is",
        ),
        (
            {"customer": "the known one"},
            "the customer in {'customer': 'the known ***'} is not known",
        ),
    ],
)
def test_a_traceback_quotes_no_body(spawn, tmp_path, body, message):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(QUOTING.replace("\n    ", "\n"))
    model = spawn(tmp_path, observer=(seen := Outcomes()), workers=1)
    assert model(body).status == 500
    (failed,) = eventually(lambda: seen.all)
    assert (message in failed.error, message in failed.traceback) == (True, True), failed
    assert "in transform_fn" in failed.traceback
    told = [failed.error, failed.traceback, model.until(requests=0)["lastError"]]
    assert not any(value in str(told) for value in ("4111", "Zoë", "DE89370400"))


@pytest.mark.parametrize("kind", orders.KINDS)
def test_each_way_to_end_is_recorded_once_with_its_stages(spawn, tmp_path, kind):
    code, workers = orders.KINDS[kind]
    model = spawn(code(tmp_path / "m"), observer=(seen := Outcomes()), workers=workers)
    model({"sleep": 0.05})
    began, gate = tmp_path / "began", tmp_path / "gate"
    leaving = model.send({"touch": str(began), "gate": str(gate)})
    eventually(began.exists)
    leaving.cancel()
    eventually(lambda: len(seen.all) == 2)
    gate.touch()
    model({"signal": 9})
    eventually(lambda: len(seen.all) == 3)
    assert ([each.status for each in seen.all], seen.lost) == ([200, 499, 502], 1)
    answered = seen.all[0]
    assert 0.05 <= sum(answered.stages.values()) <= answered.seconds
    assert "ended before it answered" in seen.all[2].error
