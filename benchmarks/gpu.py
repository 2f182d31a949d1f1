"""rehost's handlers against the stock pipeline, with no Ray and no download.

The models have the sizes of DistilBERT, ViT-base, ResNet-50 and distilgpt2, and random weights. In
float32 the exit status is 1 if one of rehost's answers is wrong, or if TF32 is in use.
"""

import argparse
import io
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as t
from PIL import Image
from rehost.handlers import Request

from . import inprocess, workloads

TOLERANCE = 1e-4
ALONE, PADDED = "stock, one at a time", "stock, padded"


def save_encoder(folder: Path) -> None:
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *workloads.WORDS]
    t.DistilBertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    t.DistilBertForSequenceClassification(t.DistilBertConfig()).save_pretrained(folder)


def save_vit(folder: Path) -> None:
    t.ViTImageProcessor().save_pretrained(folder)
    t.ViTForImageClassification(t.ViTConfig()).save_pretrained(folder)


def save_resnet(folder: Path) -> None:
    t.ConvNextImageProcessor(size={"shortest_edge": 224}).save_pretrained(folder)
    model = t.ResNetForImageClassification(t.ResNetConfig())
    for _ in range(30):  # Its norms learn their scales, without which its outputs are huge.
        model(torch.randn(2, 3, 64, 64))
    model.save_pretrained(folder)


def save_generator(folder: Path) -> None:
    # With the usual, smaller weights, a random model only repeats one token.
    config = t.GPT2Config(n_layer=6, bos_token_id=0, eos_token_id=0, initializer_range=0.1)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<|endoftext|>", *letters]
    tokens += [f"Ġ{number}" for number in range(config.vocab_size - len(tokens))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = t.GPT2Tokenizer(vocabulary, [], pad_token=tokens[0], padding_side="left")
    tokenizer.save_pretrained(folder)
    t.GPT2LMHeadModel(config).save_pretrained(folder)


def classifying(workload: workloads.Workload) -> Callable[[int], list[Request]]:
    headers = {"content-type": workload.content_type}
    return lambda count: [Request(body, headers) for body in workload.bodies[:count]]


def prompting(count: int) -> list[Request]:
    """Each caller has its own prompt and length. A letter is a token."""
    chance, bodies = random.Random(0), []
    for _ in range(count):
        prompt = " ".join(chance.choices(workloads.WORDS, k=chance.randint(1, 16)))
        parameters = {"max_new_tokens": chance.randint(16, 64), "do_sample": False}
        bodies.append(json.dumps({"inputs": prompt, "parameters": parameters}).encode())
    return [Request(body, {"content-type": "application/json"}) for body in bodies]


@dataclass(frozen=True)
class Case:
    task: str
    save: Callable[[Path], None]
    requests: Callable[[int], list[Request]]


CASES = {
    "distilbert": Case("text-classification", save_encoder, classifying(workloads.DISTILBERT)),
    "vit": Case("image-classification", save_vit, classifying(workloads.VIT)),
    "resnet": Case("image-classification", save_resnet, classifying(workloads.RESNET)),
    "gpt2": Case("text-generation", save_generator, prompting),
}


def compare(case: Case, folder: Path, options: argparse.Namespace) -> bool:
    """Prints each way's rate and error, and returns whether rehost's answers are right."""
    requests, on_gpu = case.requests(options.requests), options.device != "cpu"
    # This comes first, since CUDA's libraries read a worker's variables only as they start.
    cores = len(os.sched_getaffinity(0))
    handler = inprocess.load(folder, folder.parent, cores, on_gpu, precision=options.precision)
    dtype = getattr(torch, options.precision)
    stock = t.pipeline(case.task, str(folder), device=options.device, dtype=dtype)
    ways: dict[str, Callable[[], list[Any]]] = {
        ALONE: lambda: _one_at_a_time(stock, requests),
        PADDED: lambda: _padded(stock, requests),
        "rehost, one at a time": lambda: [json.loads(handler.handle(r).body) for r in requests],
        "rehost, together": lambda: [
            json.loads(each.body) for each in inprocess.together(handler, requests)
        ],
    }
    answers = {name: way() for name, way in ways.items()}
    # A CPU has no TF32. A text may differ between devices where two tokens nearly tie.
    is_own_reference = case.task == "text-generation" or not on_gpu
    right = (
        answers[ALONE]
        if is_own_reference
        else _one_at_a_time(t.pipeline(case.task, str(folder), device="cpu"), requests)
    )
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * options.rounds:
        started = time.perf_counter()
        ways[name]()  # Its answers are on the host, so the device has finished.
        seconds[name].append(time.perf_counter() - started)
    print(f"{folder.name}: {handler.describe()}")
    wrong = {name: sum(map(_differs, own, right)) for name, own in answers.items()}
    for name, own in seconds.items():
        rate = len(requests) / statistics.median(own)
        print(f"  {name}: {rate:.1f} requests/s; {wrong[name]} of {len(requests)} answers differ")
    return not any(count for name, count in wrong.items() if name not in (ALONE, PADDED))


def is_tf32_off(device: str) -> bool:
    """Asks torch for TF32, as a script may. A worker's variables must overrule that."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    operations = {
        "product": (torch.matmul, (512, 512), (512, 512)),
        "convolution": (torch.conv2d, (8, 64, 32, 32), (64, 64, 3, 3)),
    }
    errors = {}
    for name, (operation, *shapes) in operations.items():
        inputs = [torch.randn(shape) for shape in shapes]
        exact = operation(*(each.double() for each in inputs))
        found = operation(*(each.to(device) for each in inputs)).cpu()
        errors[name] = float((found - exact).norm() / exact.norm())
        print(f"A {name} has a relative error of {errors[name]:.0e}.")
    return max(errors.values()) < 1e-5  # TF32 keeps about three digits, and float32 seven.


def _arguments(request: Request) -> tuple[Any, dict[str, Any]]:
    if request.content_type == "image/jpeg":
        return Image.open(io.BytesIO(request.body)), {}
    given = json.loads(request.body)
    return given["inputs"], given.get("parameters", {})


def _one_at_a_time(pipeline: Any, requests: list[Request]) -> list[Any]:
    return [pipeline(inputs, **parameters) for inputs, parameters in map(_arguments, requests)]


def _padded(pipeline: Any, requests: list[Request]) -> list[Any]:
    """One batch has one length, so most generated texts run on past their own."""
    inputs, parameters = zip(*map(_arguments, requests), strict=True)
    longest = max(parameters, key=lambda each: each.get("max_new_tokens", 0))
    return pipeline(list(inputs), batch_size=len(inputs), **longest)


def _differs(found: Any, right: Any) -> bool:
    found, right = (each[0] if isinstance(each, list) else each for each in (found, right))
    if "score" in right:
        return not abs(found.get("score", -1) - right["score"]) <= TOLERANCE
    return found != right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16", "float16"], default="float32"
    )
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--requests", type=int, default=64, help="that wait at once")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU here. Try --device cpu.")
    torch.manual_seed(0)
    results = []
    with tempfile.TemporaryDirectory() as home:
        for name in options.models:
            CASES[name].save(folder := Path(home, name))
            results.append(compare(CASES[name], folder, options))
    results.append(is_tf32_off(options.device))
    return int(options.precision == "float32" and not all(results))


if __name__ == "__main__":
    sys.exit(main())
