"""A SageMaker script with all four hooks. It counts the words of a text, less the common ones."""

import json
import os
import re
from collections import Counter


def model_fn(model_dir):
    with open(os.path.join(model_dir, "stop_words.txt")) as file:
        return set(file.read().split())


def input_fn(body, content_type):
    if content_type != "application/json":
        raise ValueError(f"send application/json, not {content_type}")
    return json.loads(body)["text"]


def predict_fn(text, stop_words):
    return Counter(word for word in re.findall(r"\w+", text.lower()) if word not in stop_words)


def output_fn(counts, accept):
    return json.dumps(dict(counts.most_common(3))), "application/json"
