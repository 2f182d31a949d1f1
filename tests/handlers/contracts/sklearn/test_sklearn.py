import io
import pickle

import pytest
import scipy.sparse
from sklearn.linear_model import LinearRegression
from support import CSV, JSON, close_to, parsed

LOADER = "import pickle\ndef model_fn(model_dir): return pickle.load(open('model.pkl', 'rb'))\n"
FILES = {"model.pkl": pickle.dumps(LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 1, 2]))}


def test_the_defaults(script):
    model = script(LOADER, FILES)
    assert model.description["contract"] == "sklearn"
    assert model([1, 2], content_type=None).json == close_to([5.0])
    assert parsed(model("1,2.5\n3,4", CSV, accept=CSV).body, CSV) == close_to([[6.0], [11.0]])
    sparse = io.BytesIO()
    scipy.sparse.save_npz(sparse, scipy.sparse.csr_matrix([[0, 2]]))
    assert model(sparse.getvalue(), "application/x-npz").json == close_to([4.0])
    assert (model([[1, 2, 3]]).status, model("a,b", CSV).status) == (400, 400)
    assert "separator at the end" in model("1,2,\n3,4,", CSV).text


@pytest.mark.parametrize(
    ("result", "env", "expected"),
    [
        (
            "worker.Response(encoders.encode(p.round(), a), a, 202, mimetype=a)",
            {},
            (202, "5.0\n", "text/csv; charset=utf-8"),
        ),
        ("{'a': 1}", {}, (200, '{"a": 1}', JSON)),
        ("'five'", {}, (200, "five", "text/html; charset=utf-8")),
        ("'five'", {"SAGEMAKER_MULTI_MODEL": "true"}, (200, "five", CSV)),
    ],
)
def test_replies_follow_flask_unless_multi_model(script, result, env, expected):
    code = f"from sagemaker_containers.beta.framework import encoders, worker\ndef output_fn(p, a): return {result}"
    answer = script(LOADER + code, FILES, env=env)([1, 2], accept=CSV)
    assert (answer.status, answer.text, answer.content_type) == expected
