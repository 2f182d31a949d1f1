"""The SDK's own predictors, batch transform, pipelines, and scripts like JumpStart's."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from rehost.configs.transform import Transform
from rehost.deployments.jobs.transform.scoring import Piece, Scorer
from support import CSV, JSON, OFFLINE_PIP, built_in, close_to, notebook, wheels, write
from support.built_in import LINES, RECORDIO

PREDICTORS = {
    "linear-learner": "LinearLearnerPredictor",
    "kmeans": "KMeansPredictor",
    "pca": "PCAPredictor",
    "factorization-machines": "FactorizationMachinesPredictor",
    "knn": "KNNPredictor",
}
SET_UP = """
    import io, numpy, sagemaker, scipy.sparse
    from sagemaker.amazon import common
    session = sagemaker.Session()

    def written(rows, dtype, is_sparse):
        file, rows = io.BytesIO(), numpy.array(rows, dtype)
        if is_sparse:
            labels = numpy.arange(len(rows)).astype(dtype)
            common.write_spmatrix_to_sparse_tensor(file, scipy.sparse.csr_matrix(rows), labels)
        else:
            common.write_numpy_to_dense_tensor(file, rows)
        return file.getvalue()

    def labels(records, tensor):
        return [{k: list(getattr(v, tensor).values) for k, v in r.label.items()} for r in records]
"""


@pytest.fixture(scope="module")
def sdk(models, tmp_path_factory):
    """A notebook whose endpoint N is the Nth model, behind the least HTTP server."""

    class Invocations(BaseHTTPRequestHandler):
        def do_POST(self):
            model = list(models.values())[int(self.path.split("/")[2])].call
            body = self.rfile.read(int(self.headers["Content-Length"]))
            answer = model(body, self.headers["Content-Type"], self.headers["Accept"])
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.content_type)
            self.end_headers()
            self.wfile.write(answer.body)

    with HTTPServer(("127.0.0.1", 0), Invocations) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with notebook.opened("sdk2", url, tmp_path_factory.mktemp("sdk"), {}, {}) as run:
            run(SET_UP)
            yield run
        server.shutdown()


def test_the_sdks_predictor_sends_and_reads_recordio(sdk, models, kind, rows):
    found = sdk(
        """
        predictor = getattr(sagemaker, name)(endpoint, session)
        replies = [predictor.predict(numpy.array(rows, dtype)) for dtype in ("float32", "float64")]
        predictor.serializer = sagemaker.serializers.IdentitySerializer(predictor.content_type)
        replies.append(predictor.predict(written(rows, "float32", True)))
        [labels(each, tensor) for each in replies]
        """,
        name=PREDICTORS[kind.algorithm],
        endpoint=str(list(models.values()).index(kind)),
        rows=rows[:9].tolist(),
        tensor="float64_tensor" if kind.algorithm == "knn" else "float32_tensor",
    )
    expected = [
        {key: np.ravel(value).tolist() for key, value in kind.answer(row).items()}
        for row in rows[:9]
    ]
    assert found == [close_to(expected, 1e-5)] * 3


def transformed(steps, data, **settings):
    job = Transform.parse({"input": "in", "output": "out", **settings})
    piece = Piece(0, data)
    steps[0].run(Scorer([each.running for each in steps], job).score([piece])).result(60)
    assert piece.failure is None
    return piece.data


def test_batch_transform_and_a_pipeline_from_scikit_learn(spawn, sdk, tmp_path):
    model = spawn(built_in.small(tmp_path / "model"), image="linear-learner:1", workers=1)
    scores = b'{"score":5.5}\n{"score":11.5}\n'
    records = bytes.fromhex(sdk('written([[1, 2], [3, 4]], "float32", False).hex()'))
    for strategy in ("MultiRecord", "SingleRecord"):
        job = {"accept": LINES, "assemble_with": "Line", "batch_strategy": strategy}
        for data, content_type, split_type in [
            (b"1,2\r\n3,4\r\n", CSV, "Line"),
            (b'{"features": [1, 2]}\n{"features": [3, 4]}', LINES, "Line"),
            (records, RECORDIO, "RecordIO"),
        ]:
            job |= {"content_type": content_type, "split_type": split_type}
            assert transformed([model], data, **job) == scores
    job = {"content_type": CSV, "split_type": "Line"}
    joined = transformed(
        [model], b"a,1,2\nb,3,4\n", **job, input_filter="$[1:]", join_source="Input"
    )
    assert joined == b"a,1,2,5.5\nb,3,4,11.5\n"

    code = "def model_fn(folder): return 10\ndef predict_fn(rows, scale): return rows / scale"
    first = spawn(
        write(tmp_path / "first", {"code/inference.py": code}),
        contract="sklearn",
        env={"SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": CSV},
        workers=1,
    )
    assert transformed([first, model], b"10,20\n30,40\n", **job, accept=LINES) == scores


JUMPSTART = """
import numpy as np
import sagemaker_jumpstart_script_utilities as utilities
from constants import constants
from sagemaker_inference import encoder

def model_fn(folder): return float(utilities.VERSION)

def transform_fn(share, body, content_type, accept):
    output = {"probabilities": np.array([[1 - share, share]] * len(body.splitlines()))}
    if accept.endswith(constants.VERBOSE):
        output["predicted_label"] = output["probabilities"].argmax(axis=1)
        accept = accept[: -len(constants.VERBOSE)]
    return encoder.encode(output, accept)
"""


def test_a_script_laid_out_as_jumpstarts(spawn, tmp_path):
    wheels.wheel(tmp_path / "code/lib/utilities", "sagemaker_jumpstart_script_utilities", "0.75")
    (wheel,) = tmp_path.rglob("*.whl")
    files = {
        "code/inference.py": JUMPSTART,
        "code/constants/__init__.py": "",
        "code/constants/constants.py": "VERBOSE = ';verbose'",
        "code/requirements.txt": f"/opt/ml/model/{wheel.relative_to(tmp_path)}",
    }
    env = {"SAGEMAKER_PROGRAM": "inference.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code"}
    model = spawn(write(tmp_path, files), env=env | OFFLINE_PIP, workers=1)
    plain = {"probabilities": [[0.25, 0.75]]}
    assert model("1,2", CSV, JSON).json == plain
    assert model("1,2", CSV, f"{JSON};verbose").json == plain | {"predicted_label": [1]}
