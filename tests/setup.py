"""Downloads what the tests need, so that they can run without a network."""

import subprocess
import sys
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


def run(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def main():
    import numpy
    import torch
    from rehost import sources

    for name in MODELS:
        sources.fetch(f"hf://{name}", {}, 10**10)
    run("pip", "download", "--quiet", "--no-deps", "--dest", ASSETS / "wheels", *WHEELS)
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
