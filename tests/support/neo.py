"""Builds small artifacts that the real DLR runtime loads."""

import json
import struct
import subprocess

import numpy as np

from . import write

_KERNELS = r"""
#include <math.h>
#include <stdint.h>
typedef struct { void *data; int32_t device[2], rank; uint8_t code, bits; uint16_t lanes; int64_t *shape; } T;
static int64_t size(T *t) { int64_t n = 1; for (int i = 0; i < t->rank; i++) n *= t->shape[i]; return n; }
int dense_softmax(T **a, int *codes, int count) {
  float *x = a[0]->data, *w = a[1]->data, *y = a[2]->data, total = 0;
  int64_t width = size(a[0]), classes = size(a[2]);
  for (int c = 0; c < classes; c++) {
    float sum = 0;
    for (int i = 0; i < width; i++) sum += x[i] * w[c * width + i];
    total += y[c] = expf(sum);
  }
  for (int c = 0; c < classes; c++) y[c] /= total;
  return 0;
}
int mix(T **a, int *codes, int count) {
  float *x = a[0]->data, *z = a[2]->data, *sum = a[3]->data, *product = a[4]->data;
  int32_t *n = a[1]->data;
  for (int i = 0; i < size(a[0]); i++) { sum[i] = x[i] + n[i] + z[i]; product[i] = x[i] * n[i]; }
  return 0;
}
"""
_TREES = r"""
#include <stddef.h>
typedef union { int missing; float value; } Cell;
static float cell(Cell *row, int i) { return row[i].missing == -1 ? 100 : row[i].value; }
size_t get_num_feature(void) { return 3; }
size_t get_num_output_group(void) { return GROUPS; }
float predict(Cell *row, int margin) { return cell(row, 0) + 2 * cell(row, 1) + 3 * cell(row, 2); }
size_t predict_multiclass(Cell *row, int margin, float *out) {
  for (int i = 0; i < GROUPS; i++) out[i] = cell(row, i);
  return GROUPS;
}
"""


def _compile(folder, source, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    command = [
        "cc",
        "-shared",
        "-fPIC",
        *flags,
        "-x",
        "c",
        "-",
        "-o",
        folder / "compiled.so",
        "-lm",
    ]
    subprocess.run(command, input=source.encode(), check=True)
    return folder


def _params(weights):
    out = struct.pack("<QQQ", 0xF7E58D4F05049CB7, 0, len(weights))
    out += b"".join(struct.pack("<Q", len(name)) + name.encode() for name in weights)
    out += struct.pack("<Q", len(weights))
    for array in weights.values():
        out += struct.pack("<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, array.ndim, 2, 32, 1)
        out += struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes) + array.tobytes()
    return out


def graph(folder, kernel, inputs, weights, outputs):
    """One operation over `inputs` ({name: (dtype, shape)}) and `weights`, with float outputs."""
    given = inputs | {name: ("float32", array.shape) for name, array in weights.items()}
    count, entries = len(given), [*given.values(), *(("float32", shape) for shape in outputs)]
    attrs = {
        "func_name": kernel,
        "num_inputs": str(count),
        "num_outputs": str(len(outputs)),
        "flatten_data": "0",
    }
    operation = {
        "op": "tvm_op",
        "name": "op",
        "inputs": [[i, 0, 0] for i in range(count)],
        "attrs": attrs,
    }
    described = {
        "nodes": [*({"op": "null", "name": name, "inputs": []} for name in given), operation],
        "arg_nodes": list(range(count)),
        "heads": [[count, i, 0] for i in range(len(outputs))],
        "node_row_ptr": [*range(count + 1), len(entries)],
        "attrs": {
            "dltype": ["list_str", [dtype for dtype, _ in entries]],
            "shape": ["list_shape", [list(shape) for _, shape in entries]],
            "storage_id": ["list_int", list(range(len(entries)))],
        },
    }
    files = {"compiled_model.json": json.dumps(described), "compiled.params": _params(weights)}
    return write(_compile(folder, _KERNELS), files)


def classifier(folder, shape, scale=1.0):
    """Returns numpy's version of the same model."""
    weight = np.random.default_rng(0).normal(0, scale, (3, int(np.prod(shape)))).astype(np.float32)
    graph(folder, "dense_softmax", {"data": ("float32", shape)}, {"weight": weight}, [(1, 3)])

    def reference(values):
        scores = np.exp(weight @ np.ravel(values))
        return (scores / scores.sum()).tolist()

    return reference


def mixer(folder):
    """Three inputs whose names do not sort in their order, of two dtypes, and two outputs."""
    inputs = {"x": ("float32", (2,)), "count": ("int32", (2,)), "z": ("float32", (2,))}
    return graph(folder, "mix", inputs, {}, [(2,), (2,)])


def trees(folder, groups=1):
    """Scores a + 2b + 3c, or with several groups the cells themselves. A missing cell is 100."""
    return _compile(folder, _TREES, f"-DGROUPS={groups}")
