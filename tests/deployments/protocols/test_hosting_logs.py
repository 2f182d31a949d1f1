"""CloudWatch's log calls with boto3. The logs are files of the test, in place of Ray's."""

import logging
from datetime import datetime
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.deployments.cluster import ray_private, replica_logs
from rehost.deployments.cluster.model_info import MODEL_DEPLOYMENT
from rehost.deployments.control.hosting.transforms import log_file
from rehost.deployments.jobs.transform import journal
from rehost.deployments.requests.rights import Rights
from rehost.deployments.telemetry import log_events
from rehost.deployments.telemetry.log_events import Query
from support import hosting
from support.hosting import refused
from support.sagemaker import variant
from support.transforms import events, start

DENIED, INVALID = "AccessDeniedException", "InvalidParameterException"
BORN_MS = 1_800_000_000_000
GROUP = "/aws/sagemaker/Endpoints/churn"


def line(second, text):
    return f"INFO {datetime.fromtimestamp(BORN_MS / 1000 + second):%F %T},000 [a] {text}\n"


def words(found):
    return [each["message"].split()[-1] for each in found]


@pytest.fixture
def aws(tmp_path, monkeypatch):
    replicas = {}

    def write(application, *lines, replica="r1", deployment=MODEL_DEPLOYMENT):
        file = f"{application}-{replica}"
        replicas[file] = ray_private.ReplicaProcess(
            replica, application, deployment, "", file, False, BORN_MS
        )
        with (tmp_path / file).open("a") as log:
            log.writelines(lines)

    async def apply(readers, node_id, file, read):
        return read(tmp_path / file) if (tmp_path / file).exists() else None

    monkeypatch.setattr(ray_private, "replica_processes", replicas.values)
    monkeypatch.setattr(replica_logs.Readers, "apply", apply)
    with hosting.simulated(tmp_path / "state") as server:
        server.write, server.logs = write, server.client_of("logs")
        server.create("churn", server.config("first"))
        yield server


def streams(aws, group=GROUP, **more):
    pages = aws.logs.get_paginator("describe_log_streams").paginate(
        logGroupName=group, PaginationConfig={"PageSize": 1}, **more
    )
    return list(pages.search("logStreams[].logStreamName"))


def test_a_deploy_that_follows_the_log_as_the_sdks_do_prints_each_line_once(aws):
    printed, config = [], {"MaxItems": 4, "PageSize": 2}

    def poll():
        for page in aws.logs.get_paginator("filter_log_events").paginate(
            logGroupName=GROUP, logStreamNamePrefix="AllTraffic/", PaginationConfig=config
        ):
            if "nextToken" in page:
                config["StartingToken"] = page["nextToken"]
                printed.extend(page["events"])

    for group in (GROUP, f"{GROUP}-to-come"):
        assert aws.logs.filter_log_events(logGroupName=group).keys() == {
            "events",
            "ResponseMetadata",
        }
    aws.write("churn", ":job_id:01\n", line(1, "a"), "    b\n", "\n", line(3, "d"), "unfini")
    aws.write("churn", line(2, "c"), line(4, "e"), replica="r2")
    for _ in range(3):
        poll()
    aws.write("churn", "shed\n")
    aws.write("churn@canary", line(0, "late"), replica="r3")
    for _ in range(2):
        poll()
    assert words(printed) == [*"abcde", "late", "unfinished"]
    ids = {each["eventId"] for each in printed}
    assert len(ids) == 7 and ids == {
        each["eventId"] for each in events(aws.logs, "Endpoints/churn")
    }
    span = {"startTime": BORN_MS + 2000, "endTime": BORN_MS + 3000}
    assert words(events(aws.logs, "Endpoints/churn", **span)) == ["c", "d", "unfinished"]
    assert words(events(aws.logs, "Endpoints/churn", logStreamNames=["AllTraffic/r2"])) == [
        "c",
        "e",
    ]
    assert streams(aws, orderBy="LastEventTime", descending=True)[0] == "AllTraffic/r2"


def test_a_stream_is_read_in_both_directions_and_its_end_returns_the_same_token(aws):
    aws.write(
        "churn", *(line(second, text) for second, text in zip([1, 2, 2, 3], "abcd", strict=True))
    )

    def get(**more):
        return aws.logs.get_log_events(logGroupName=GROUP, logStreamName="AllTraffic/r1", **more)

    last = get(limit=3)
    assert words(last["events"]) == [*"bcd"]
    assert words(get(nextToken=last["nextBackwardToken"])["events"]) == ["a"]
    end = get(nextToken=last["nextForwardToken"])
    assert (end["events"], end["nextForwardToken"]) == ([], last["nextForwardToken"])
    aws.write("churn", line(4, "e"))
    assert words(get(nextToken=end["nextForwardToken"])["events"]) == ["e"]
    found = get(startFromHead=True, startTime=BORN_MS + 2000, endTime=BORN_MS + 4000)["events"]
    assert [each["timestamp"] - BORN_MS for each in found] == [2000, 2000, 3000]


def test_streams_are_named_after_variants_also_while_they_load_and_after_they_fail(aws):
    aws.world.settle()
    aws.write("churn", replica="old")
    pair = variant(aws.model("good"), "A"), variant(aws.model("broken"), "B")
    aws.update("churn", aws.config("pair", *pair))
    aws.create("named", aws.config("named", variant(aws.model("two", "good", "broken"), "Main")))
    for name in ("churn.v2.A", "churn.v2.B", "named.2", "churn-other"):
        aws.write(name)
    for _ in range(2):
        assert streams(aws) == ["A/r1", "AllTraffic/old", "B/r1"]
        assert streams(aws, "/aws/sagemaker/Endpoints/named") == ["Main/r1"]
        aws.world.settle()
    assert "FailureReason" in aws.describe("churn")


def test_a_key_reads_only_its_own_models_components_and_jobs(aws, tmp_path):
    aws.create("shared", aws.config("machines", {"VariantName": "V"}))
    aws.client.create_inference_component(
        InferenceComponentName="churn-part",
        EndpointName="shared",
        Specification={"ModelName": "first"},
    )
    aws.write("shared.churn-part", line(1, "shared.churn-part"))
    for name in ("ingress", "churn.own-app"):
        aws.write(name, line(1, name), deployment="other")
    assert words(events(aws.logs, "InferenceComponents/churn-part", "V/")) == ["shared.churn-part"]
    assert events(aws.logs, "Endpoints/ingress") == events(aws.logs, "Endpoints/churn") == []
    for name in ("churn-1", "other"):
        start(aws, name, "first", machines={"InstanceCount": 2})
        job = aws.world.ledger.resources["transform-job", name]
        (tmp_path / log_file(job)).write_text(line(1, name))
    aws.rights = Rights("team", frozenset({"read"}), ("churn*",))
    assert streams(aws, "/aws/sagemaker/TransformJobs") == [f"churn-1/instance-{n}" for n in "12"]
    assert words(events(aws.logs, "TransformJobs")) == ["churn-1"]
    assert events(aws.logs, "InferenceComponents/churn-part") == []
    for group, prefix in [("Endpoints/shared", None), ("TransformJobs", "other/")]:
        with refused("not among the `names`", DENIED):
            events(aws.logs, group, prefix)
    for aws.rights in (Rights("caller", frozenset({"invoke"})), Rights(is_anonymous=True)):
        with refused("key", DENIED):
            events(aws.logs, "Endpoints/churn")


def test_what_is_not_served_is_refused_by_name(aws):
    aws.write("churn")
    for field, value, kind in [
        ("filterPattern", "ERROR", "ValidationException"),
        ("nextToken", "f/1", INVALID),
        ("startFromHead", False, INVALID),
    ]:
        with refused(field, kind):
            aws.logs.filter_log_events(logGroupName=GROUP, **{field: value})
    with refused("log group does not exist", "ResourceNotFoundException"):
        streams(aws, "/aws/sagemaker/TrainingJobs")
    with refused("log stream does not exist", "ResourceNotFoundException"):
        aws.logs.get_log_events(logGroupName=GROUP, logStreamName="AllTraffic/r")
    with refused("GetLogEvents", "UnknownOperationException"):
        aws.logs.delete_log_group(logGroupName=GROUP)


ENTRIES = st.lists(
    st.tuples(st.none() | st.integers(0, 2), st.text("ab é", max_size=90)), max_size=20
)


@given(ENTRIES, st.integers(1, 5), st.integers(0, 9), st.integers(0, 20), st.booleans())
def test_pages_hold_each_line_of_a_span_once(tmp_path_factory, entries, limit, since, until, back):
    path, second, lines = tmp_path_factory.getbasetemp() / "paged.err", 0, []
    for later, text in entries:
        second += later or 0
        lines.append((second, f"{text}\n" if later is None else line(second, text)))
    path.write_text("".join(text for _, text in lines))
    span, found, at = (BORN_MS + since * 1000, BORN_MS + until * 1000), [], None
    with patch.object(log_events, "BLOCK", 64):
        while (page := log_events.read(path, Query(at, back, *span, limit), BORN_MS, False)).events:
            assert len(page.events) <= limit
            found = page.events + found if back else found + page.events
            at = page.start if back else page.end
    assert [((each.time_ms - BORN_MS) / 1000, f"{each.text}\n") for each in found] == [
        (second, text) for second, text in lines if since <= second < until and text.strip()
    ]


def test_a_jobs_log_stops_growing_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_MB", 10 / 2**20)
    monkeypatch.setattr(journal.log, "handlers", [logging.NullHandler()])
    own = journal.Journal(path := tmp_path / "job")
    for text in ("100% of a line", "second", "third"):
        own.add([(logging.INFO, text)])
    own.close()
    first, last = path.read_text().splitlines()
    assert (first, "later lines are left out" in last) == ("100% of a line", True)
