"""Models of the built-in algorithms, laid out as their training jobs do. MXNet writes the arrays."""

import json
import struct
import zipfile

import numpy as np

from . import npy, write
from .mx import mx

LINES, RECORDIO = "application/jsonlines", "application/x-recordio-protobuf"
_LOSSES = {
    "regressor": "squared_loss",
    "binary_classifier": "logistic",
    "multiclass_classifier": "softmax_loss",
}


def small(folder):
    """A Linear Learner whose score for the row a,b is a + 2b + 0.5."""
    return linear(folder, [[1], [2]], [0.5])


def arrays(folder, content):
    """A list of arrays, or a dict of them."""

    def as_mxnet(value):
        return value if isinstance(value, mx.nd.NDArray) else mx.nd.array(np.array(value))

    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = {name: as_mxnet(value) for name, value in content.items()}
    else:
        content = list(map(as_mxnet, content))
    mx.nd.save(str(folder / "model_algo-1"), content)
    return folder


def zipped(folder, member, weights, files):
    path = arrays(folder, {f"arg:{name}": each for name, each in weights.items()}) / "model_algo-1"
    params = path.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, params)
        for name, content in files.items():
            archive.writestr(name, json.dumps(content))
    return folder


def linear(folder, weight, bias, kind="regressor", **settings):
    settings = {"predictor_type": kind, "loss_type": _LOSSES[kind], "threshold": 0.5} | settings
    files = {"additional-params.json": settings, "mx-mod-symbol.json": {}, "manifest.json": {}}
    return zipped(folder, "mx-mod-0000.params", {"fc0_bias": [bias], "fc0_weight": weight}, files)


def kmeans(folder, centres):
    return arrays(folder, [centres])


def pca(folder, components, mean=None):
    content = {"s": np.full(len(components[0]), np.nan), "v": components}
    return arrays(folder, content if mean is None else content | {"mean": [mean]})


def factorization(folder, bias, linear, factors, kind="regressor", rows=None, features=None):
    """`linear` and `factors` are the weights of these `rows`, among that many `features`."""
    rows = np.arange(len(linear)) if rows is None else rows
    features = features or len(linear)

    def row_sparse(values):
        shape = features, values.shape[1]
        return mx.nd.sparse.row_sparse_array((values, rows), shape, dtype="float32")

    weights = {
        "w1_weight": row_sparse(np.reshape(linear, (-1, 1))),
        "v": row_sparse(np.array(factors)),
        "w0_weight": [bias],
    }
    settings = {"predictor_type": kind, "num_factors": str(np.shape(factors)[1])}
    files = {"meta.json": {"training_parameters": settings}, "symbol.json": {}}
    return zipped(folder, "params", weights, files)


def knn(folder, points, labels, k, kind="classifier", index=b"IxF2", **settings):
    points = np.array(points, "<f4")
    count, features = points.shape
    head = struct.pack("<4siqqq?iQ", index, features, count, 2**20, 2**20, True, 1, points.size)
    reduction = {"type": "identity", "input_dim": features}
    usual = {"k": k, "predictor_type": kind, "normalize": False, "dimension_reduction": reduction}
    files = {
        "model_algo-1": head + points.tobytes(),
        "model_algo-1.json": json.dumps(usual | settings),
        "model_algo-1-labels.npy": npy(np.array(labels, np.float64)),
    }
    return write(folder, files)


def dense(rows):
    return {"instances": [{"features": row} for row in np.asarray(rows).tolist()]}


def sparse_row(keys, values, width):
    return {"data": {"features": {"keys": keys, "values": values, "shape": [width]}}}


def sparse(rows):
    return {
        "instances": [
            sparse_row(row.nonzero()[0].tolist(), row[row != 0].tolist(), len(row))
            for row in np.asarray(rows)
        ]
    }


def csv(rows):
    return "".join(",".join(map(repr, row)) + "\n" for row in np.asarray(rows).tolist())
