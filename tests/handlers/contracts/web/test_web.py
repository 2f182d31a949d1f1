import pytest
from rehost.configs import LoadError
from support import CSV, eventually, write
from support.local import planned, request
from support.workers import spawned

FLASK = """
import os, threading, flask
prefix = "/opt/ml/"
app = flask.Flask(__name__)
@app.route("/ping")
def ping(): return "", 200 if os.path.exists(os.path.join(prefix, "model", "factor")) else 404
@app.route("/invocations", methods=["POST"])
def invocations():
    assert threading.current_thread() is threading.main_thread()
    if flask.request.content_type == "text/csv":
        return flask.Response((f"{n}\\n" for n in flask.request.data.decode()), mimetype="text/csv")
    factor = int(open("/opt/ml/model/factor").read())
    sent = flask.request.headers.get("X-Amzn-SageMaker-Custom-Attributes")
    return {"y": flask.request.json["x"] * factor, "unit": open("unit").read()}, 201, {"X-Back": sent}
"""
FASTAPI = """
import asyncio, contextlib, itertools, os, pathlib, threading
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse
marks = pathlib.Path(os.environ["MARKS"])
@contextlib.asynccontextmanager
async def lifespan(app):
    yield {"factor": int(os.environ.get("FACTOR", 3)), "barrier": asyncio.Barrier(3)}
    (marks / "stopped").touch()
def create():
    app = FastAPI(lifespan=lifespan)
    app.get("/ping")(lambda: {})
    app.post("/invocations")(invocations)
    return app
async def endless():
    try:
        for n in itertools.count():
            (marks / "streaming").touch()
            yield str(n)
            await asyncio.sleep(0.01)
    finally: (marks / "left").touch()
async def invocations(body: dict, request: Request, later: BackgroundTasks):
    assert threading.current_thread() is threading.main_thread()
    if "meet" in body: await request.state.barrier.wait()
    if "stream" in body: return StreamingResponse(iter(body["stream"]) if body["stream"] else endless())
    later.add_task((marks / "later").touch)
    return body["x"] * request.state.factor
"""


def test_a_flask_application_from_outside_the_archive(spawn, tmp_path):
    write(tmp_path, {"model/factor": "2", "program/predictor.py": FLASK, "program/unit": "kg"})
    model = spawn(tmp_path / "model", script=str(tmp_path / "program"), app="predictor:app")
    answer = model({"x": 4}, headers={"X-Amzn-SageMaker-Custom-Attributes": "a=b"})
    assert (answer.status, answer.text, answer.headers["x-back"]) == (
        201,
        '{"unit":"kg","y":8}\n',
        "a=b",
    )
    streamed = model("abc", CSV)
    assert (streamed.text, len(streamed.chunks), streamed.content_type) == (
        "a\nb\nc\n",
        3,
        "text/csv; charset=utf-8",
    )
    assert (model("{").status, model({}).status, model.description["contract"]) == (400, 500, "web")


def test_a_fastapi_application_with_its_lifespan_streams_and_concurrency(tmp_path):
    write(tmp_path, {"model/code/main.py": FASTAPI})
    with spawned(tmp_path / "model", app="main:create()", env={"MARKS": str(tmp_path)}) as model:
        answers = model.together([request({"x": n, "meet": 1}) for n in range(3)])
        assert [answer.json for answer in answers] == [0, 3, 6]
        eventually((tmp_path / "later").exists)
        assert model({"stream": ["a", "b"]}).text == "ab"
        assert (model("[]").status, model({}).status) == (422, 500)
        endless = model.send({"stream": []})
        eventually((tmp_path / "streaming").exists)
        endless.cancel()
        eventually((tmp_path / "left").exists)
    assert (tmp_path / "stopped").exists()


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"app": "predictor:app"}, "GET /ping with 404"),
        ({"app": "predictor:application"}, "predictor does not define"),
        ({"app": "predictor:prefix"}, "a str, not a WSGI or ASGI application"),
        (
            {"app": "main:create()", "env": {"MARKS": "", "FACTOR": "x"}},
            "start-up failed. ValueError",
        ),
        ({"app": "predictor.py"}, "use module:name"),
        ({"contract": "web"}, "needs `app`"),
    ],
)
def test_an_application_that_cannot_serve_says_why(spawn, tmp_path, args, reason):
    with pytest.raises(LoadError, match=reason):
        spawn(write(tmp_path, {"predictor.py": FLASK, "main.py": FASTAPI}), **args)


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"predictor.py": FLASK, "serve": "#!/bin/sh", "m.joblib": ""}, "`app: predictor:app`"),
        ({"code/inference.py": "import torch" + FLASK}, "`app: inference:app`"),
        (
            {"api/main.py": FASTAPI, "weights": ""},
            r"FastAPI application. Set `app: api.main:create\(\)`",
        ),
        ({"serve": "#!/bin/sh"}, r"`command: \[./serve\]`"),
        ({"model-settings.json": "{}", "model.onnx": ""}, "MLServer.*`command`"),
    ],
)
def test_someones_own_container_is_recognised(tmp_path, files, advice):
    with pytest.raises(LoadError, match=advice):
        planned(write(tmp_path, files))


@pytest.mark.parametrize(
    "start",
    [
        "loop = asyncio.get_event_loop(); task = loop.create_task(work())",
        "loop = asyncio.get_running_loop(); task = asyncio.create_task(work())",
        "loop = asyncio.get_event_loop(); task = loop.create_task(work()); asyncio.run(work())",
    ],
)
def test_the_loop_that_an_application_saw_on_import_serves_it(spawn, tmp_path, start):
    code = f"""
        import asyncio, fastapi
        async def work(): return 7
        {start}
        app = fastapi.FastAPI()
        app.get("/ping")(lambda: {{}})
        @app.post("/invocations")
        async def answer(): return [loop is asyncio.get_running_loop(), await task]
    """
    assert spawn(write(tmp_path, {"main.py": code}), app="main:app")("1").json == [True, 7]


def test_an_application_finds_the_classes_that_it_pickled_as_main(spawn, tmp_path):
    code = """
        import pickle
        class Words: pass
        model = pickle.loads(b"c__main__\\nWords\\n.")
        def app(environ, start_response):
            start_response("200 OK", [])
            return [model.__name__.encode()]
    """
    assert spawn(write(tmp_path, {"main.py": code}), app="main:app")("1").text == "Words"
