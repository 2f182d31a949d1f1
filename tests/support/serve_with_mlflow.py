"""Saves models with this Python's MLflow, and serves each with that release's own application.

`python serve_with_mlflow.py FOLDER REQUIREMENT...` prints each model's port, and ends with its input.
"""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from mlflow import pyfunc
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema

RELEASE = tuple(map(int, mlflow.__version__.split(".")[:2]))
COLUMNS = {"n": "long", "x": "double", "flag": "boolean", "code": "string"}
ROWS = np.random.RandomState(0).normal(size=(60, 2))
LABELS = (ROWS[:, 0] > ROWS[:, 1]).astype(int)


class Probe(pyfunc.PythonModel):
    """Tells what it was given, or does what a column `do` says."""

    def load_context(self, context):
        import probe_code

        self.facts = [probe_code.WORD, Path(context.artifacts["note"]).read_text()]
        self.facts.append(getattr(context, "model_config", None))

    def predict(self, context, model_input, params=None):
        given = model_input
        if not isinstance(given, pd.DataFrame):
            return {"type": type(given).__name__, "value": given, "params": params}
        if "do" not in given:
            rows = given.astype(str).values.tolist()
            kinds = {str(name): str(kind) for name, kind in given.dtypes.items()}
            return {"columns": list(kinds.items()), "rows": rows, "params": params}
        if given["do"][0] == "raise":
            raise ValueError(f"It failed with {os.environ['TOKEN']}.")
        if given["do"][0] == "refuse":
            raise mlflow.exceptions.MlflowException("It refused.")
        return {
            "array": np.array([[0.1, np.nan]], "float32"),
            "frame": pd.DataFrame({"a": [1, 2]}, index=["x", "y"]),
            "series": pd.Series([1]),
            "bytes": [b"abc"],
            "object": object(),
            "facts": self.facts,
            "count": [len(given)],
        }[given["do"][0]]


def save(folder, requirements):
    code, note = folder / "probe_code.py", folder / "note.txt"
    code.write_text("WORD = 'code'")
    note.write_text("artifact")
    sys.path.append(str(folder))  # Some releases call load_context as they save.
    usual = {"pip_requirements": requirements}
    probe = {**usual, "python_model": Probe(), "artifacts": {"note": str(note)}}
    probe["code_paths" if RELEASE >= (2, 12) else "code_path"] = [str(code)]
    signature = {"inputs": Schema([ColSpec(kind, name) for name, kind in COLUMNS.items()])}
    if RELEASE >= (2, 6):
        from mlflow.types import ParamSchema, ParamSpec

        signature["params"] = ParamSchema([ParamSpec("scale", "double", 1.5)])
    if RELEASE >= (2, 8):
        probe["model_config"] = {"kept": 1, "changed": 1}
    pyfunc.save_model(str(folder / "plain"), **probe)
    pyfunc.save_model(str(folder / "signed"), signature=ModelSignature(**signature), **probe)
    save_flavor(str(folder / "flavor"), usual)


def save_flavor(path, usual):
    """Each release saves another kind, since every model costs the tests a worker's start."""
    if RELEASE < (2,):
        from sklearn.ensemble import RandomForestClassifier

        forest = RandomForestClassifier(5, random_state=0).fit(ROWS, LABELS)
        mlflow.sklearn.save_model(forest, path, pyfunc_predict_fn="predict_proba", **usual)
    elif RELEASE < (3,):

        class Hinted(pyfunc.PythonModel):
            def predict(self, context, model_input: list[str], params=None):
                return [text.upper() for text in model_input]

        pyfunc.save_model(path, python_model=Hinted(), **usual)
    else:
        from xgboost import XGBClassifier

        mlflow.xgboost.save_model(XGBClassifier(n_estimators=3).fit(ROWS, LABELS), path, **usual)


def serve(model):
    app, listener = scoring_server.init(model), socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    if RELEASE < (2, 21):
        from werkzeug.serving import make_server

        run, values = make_server("127.0.0.1", port, app, fd=listener.detach()).serve_forever, ()
    else:
        import uvicorn

        run, values = uvicorn.Server(uvicorn.Config(app, access_log=False)).run, ([listener],)
    threading.Thread(target=run, args=values, daemon=True).start()
    return port


def main():
    folder = Path(sys.argv[1])
    save(folder, sys.argv[2:])
    load = getattr(scoring_server, "load_model_with_mlflow_config", pyfunc.load_model)
    # All are loaded first, since starting a server changes how MLflow loads.
    models = {path.parent.name: load(str(path.parent)) for path in folder.glob("*/MLmodel")}
    print(json.dumps({name: serve(model) for name, model in models.items()}), flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
