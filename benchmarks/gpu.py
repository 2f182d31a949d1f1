"""rehost's handlers against the stock pipeline, with no Ray and no download.

The models have the sizes of DistilBERT, ViT-base and ResNet-50, and random weights.
"""

import argparse
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as t
from PIL import Image
from rehost.handlers import Request

from . import inprocess, workloads

ROUNDS = 5


def text_model(folder: Path) -> None:
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *workloads.WORDS]
    t.DistilBertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    t.DistilBertForSequenceClassification(t.DistilBertConfig()).save_pretrained(folder)


def vit_model(folder: Path) -> None:
    t.ViTImageProcessor().save_pretrained(folder)
    t.ViTForImageClassification(t.ViTConfig()).save_pretrained(folder)


def resnet_model(folder: Path) -> None:
    t.ConvNextImageProcessor(size={"shortest_edge": 224}).save_pretrained(folder)
    model = t.ResNetForImageClassification(t.ResNetConfig())
    for _ in range(30):  # Its norms learn their scales, without which its outputs are huge.
        model(torch.randn(2, 3, 64, 64))
    model.save_pretrained(folder)


MODELS = {
    workloads.DISTILBERT: text_model,
    workloads.VIT: vit_model,
    workloads.RESNET: resnet_model,
}


def compare(workload: workloads.Workload, folder: Path, options: argparse.Namespace) -> None:
    bodies, on_gpu = workload.bodies[: options.requests], options.device != "cpu"
    dtype = getattr(torch, options.precision)
    stock: Any = t.pipeline(workload.task, str(folder), device=options.device, dtype=dtype)
    cores = len(os.sched_getaffinity(0))
    handler = inprocess.load(folder, folder.parent, cores, on_gpu, precision=options.precision)
    requests = [Request(body, {"content-type": workload.content_type}) for body in bodies]

    def decoded(body: bytes) -> Any:
        is_image = workload.content_type == "image/jpeg"
        return Image.open(io.BytesIO(body)) if is_image else json.loads(body)["inputs"]

    ways: dict[str, Callable[[], list[Any]]] = {
        "stock, one at a time": lambda: [stock(decoded(body)) for body in bodies],
        "stock, padded": lambda: stock(list(map(decoded, bodies)), batch_size=len(bodies)),
        "rehost, one at a time": lambda: [json.loads(handler.handle(r).body) for r in requests],
        "rehost, together": lambda: [
            json.loads(each.body) for each in inprocess.together(handler, requests)
        ],
    }
    scores = {name: _scores(way()) for name, way in ways.items()}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * ROUNDS:
        started = time.perf_counter()
        ways[name]()  # Its answers are on the host, so the device has finished.
        seconds[name].append(time.perf_counter() - started)
    print(f"{workload.name}: {handler.describe()}")
    for name, own in seconds.items():
        difference = (scores[name] - scores["stock, one at a time"]).abs().max()
        rate = len(bodies) / statistics.median(own)
        print(f"  {name}: {rate:.1f} requests/s; scores differ by up to {difference:.1e}")


def _scores(answers: list[Any]) -> torch.Tensor:
    return torch.tensor([(e[0] if isinstance(e, list) else e)["score"] for e in answers])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16", "float16"], default="float32"
    )
    parser.add_argument("--requests", type=int, default=64, help="that wait at once")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU here. Try --device cpu.")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as home:
        for workload, save in MODELS.items():
            save(folder := Path(home, workload.name))
            compare(workload, folder, options)


if __name__ == "__main__":
    main()
