"""Downloads what the tests need, so that they can run without a network."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ASSETS = Path(sys.prefix) / "test-assets"

MODELS = [
    "distilbert/distilbert-base-cased-distilled-squad",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilgpt2",
    "dslim/bert-base-NER",
    "google-t5/t5-small",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
]
# They write the ModelBuilder archives. This release of version 2 signs with a key; 3 does not.
SDKS = {"sdk2": "sagemaker==2.257.1", "sdk3": "sagemaker-serve==1.27.0"}
# For models that pin other versions than the server has.
WHEELS = ["transformers==4.51.3", "tokenizers==0.21.4", "huggingface_hub==0.36.0", "numpy==1.23.5"]
# For models on Python 3.8: what rehost installs for the contracts, and the SDK for that Python.
OLD_WHEELS = [
    "boto3", "cloudpickle", "greenlet", "multi-model-server", "numpy", "onnxruntime", "orjson",
    "python-mimeparse", "python-multipart", "pyyaml", "requests", "scikit-learn", "starlette", "threadpoolctl", "torchserve",
]  # fmt: skip
TOOLKIT = "sagemaker-inference==1.10.1"
OLD_SDK = ["sagemaker==2.243.2", "graphene"]  # The first imports the second without asking for it.


def old_python():
    from rehost.sources.environments import pythons

    python = pythons.find("3.8").executable
    fetch = [python, "-m", "pip", "download", "--quiet", "--prefer-binary", *OLD_WHEELS]
    subprocess.run([*fetch, "--dest", ASSETS / "wheels-3.8"], check=True)
    run("uv", "venv", "--quiet", "--clear", "--python", python, ASSETS / "sdk-3.8")
    run("uv", "pip", "install", "--quiet", "--python", ASSETS / "sdk-3.8", *OLD_SDK)


def old_releases():
    """Installs once, as rehost would, what the tests install again from uv's cache."""
    from rehost.configs import ModelArgs
    from rehost.handlers.planning import packages, planner
    from rehost.sources.environments import pythons
    from support import REPOSITORY, releases, write

    def prepare(source, **args):
        print("Fetching the packages for", source.name, *args.values(), flush=True)
        env = {"UV_CACHE_DIR": cache, **args.pop("env", {})}
        given = ModelArgs.parse({"source": str(source), "env": env, **args})
        packages.prepare(planner.plan(given))

    cache = releases.PIP["UV_CACHE_DIR"]
    script = {"inference.py": "import joblib\ndef model_fn(d): pass"}
    with tempfile.TemporaryDirectory(dir=ASSETS) as scratch:
        os.environ["REHOST_CACHE"] = f"{scratch}/cache"
        for image, (version, needed) in releases.IMAGES.items():
            python, folder = pythons.find(version).executable, releases.folder_of(image)
            run("uv", "venv", "--quiet", "--clear", "--python", python, folder)
            run("uv", "pip", "install", "-q", "-p", folder, "--cache-dir", cache, *needed.split())
            models = Path(scratch, folder.name)
            models.mkdir()
            _, first, *_ = releases.save(image, models)
            model = write(models / first, script if "scikit" in image else {})
            prepare(model)
            prepare(model, image=image)
        scripted = write(Path(scratch, "script"), script)
        for image in (releases.PYTORCH, releases.HUGGING_FACE):
            prepare(scripted, image=image)
        handler = {"inference.py": "def handle(data, context): pass"}
        prepare(write(Path(scratch, "handler"), handler), image=releases.PYTORCH)
        prepare(
            scripted, image="sagemaker-xgboost:1.7-1", env={"SAGEMAKER_PROGRAM": "inference.py"}
        )
        project = {"setup.py": "import setuptools\nsetuptools.setup(name='a', py_modules=[])"}
        prepare(write(scripted, project))  # Building it takes setuptools.
        inputs = REPOSITORY / "tests/inputs"
        for name in ("mixed_sklearn", "xgb214_classifier", "xgb_protocol0"):
            prepare(inputs / name)
        prepare(inputs / "sklearn020", requirements=["scikit-learn==0.22.2.post1"])
        prepare(
            inputs / "numpy2_under_image",
            image="sagemaker-scikit-learn:1.2-1",
            requirements=["numpy==1.26.4"],
        )


def run(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def main():
    import numpy
    import torch
    from rehost import sources
    from support import mlflow_models

    for name in MODELS:
        sources.fetch(f"hf://{name}", {}, 10**10)
    run("pip", "download", "--quiet", "--no-deps", "--dest", ASSETS / "wheels", *WHEELS)
    # Apart, since rehost's stand-in has its name.
    run("pip", "install", "-q", "-U", "--no-deps", "--target", ASSETS / "toolkit", TOOLKIT)
    old_python()
    old_releases()
    mlflow_models.fetch()
    for name, requirement in SDKS.items():
        folder = ASSETS / name
        run("uv", "venv", "--quiet", "--clear", "--python", sys.executable, folder)
        run(
            "uv",
            "pip",
            "install",
            "--quiet",
            "--python",
            folder,
            requirement,
            f"numpy=={numpy.__version__}",
        )
        # Last on their path, the main environment lends them torch and the model libraries.
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "lent.pth").write_text(f"{Path(torch.__file__).parents[1]}\n")


if __name__ == "__main__":
    main()
