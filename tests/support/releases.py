"""Old releases of the model libraries, each in an environment of its own, as its image had it."""

import json
import shutil
import subprocess

from . import ASSETS, REPOSITORY

# `make setup` fills this cache of uv's, from which the tests install with no network.
PIP = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(ASSETS / "uv")}
# These two share the tests' one old torch.
PYTORCH = "pytorch-inference:1.13.1-cpu-py39"
HUGGING_FACE = "huggingface-pytorch-inference:1.13.1-transformers4.26.0-cpu-py39-ubuntu20.04"
# By image: its Python, and its packages.
IMAGES = {
    "sagemaker-scikit-learn:0.23-1": ("3.8", "scikit-learn==0.23.2 numpy==1.19.2 scipy==1.5.3 pandas==1.1.3"),
    "sagemaker-scikit-learn:1.0-1": ("3.8", "scikit-learn==1.0.2 numpy==1.24.1 scipy==1.8.0 pandas==1.1.3"),
    "sagemaker-scikit-learn:1.2-1": ("3.9", "scikit-learn==1.2.1 numpy==1.24.1 scipy==1.8.0 pandas==1.1.3"),
    "sagemaker-xgboost:0.90-2": ("3.8", "xgboost==0.90 numpy==1.18.5 scipy==1.3.3"),
    "sagemaker-xgboost:1.2-1": ("3.8", "xgboost==1.2.0 numpy==1.21.6 scipy==1.5.3"),
    "sagemaker-xgboost:1.7-1": ("3.9", "xgboost==1.7.4 numpy==1.24.1 scipy==1.8.0"),
}  # fmt: skip


def folder_of(image):
    return ASSETS / image.replace(":", "-")


def save(image, folder):
    """Has that release save its models below `folder`. Returns its own answers, by model."""
    program = REPOSITORY / "tests/support/save_with_release.py"
    command = [folder_of(image) / "bin/python", "-I", program, image, folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "answers.json").read_text())


def in_torchs_format(address, folder):
    """A Hub model as the archives of the older images hold it, which had no safetensors."""
    import safetensors.torch
    import torch
    from rehost import sources

    for path in sources.fetch(address, {}, 10**10).iterdir():
        if path.suffix == ".safetensors":
            torch.save(safetensors.torch.load_file(path), folder / "pytorch_model.bin")
        elif path.is_file():
            shutil.copy(path, folder)
    return folder
