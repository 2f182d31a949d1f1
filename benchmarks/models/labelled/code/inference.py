"""Answers with the variable LABEL, which tells a caller which revision answered."""

import os


def model_fn(model_dir):
    return os.environ.get("LABEL", "first")


def transform_fn(label, body, content_type, accept):
    return label
