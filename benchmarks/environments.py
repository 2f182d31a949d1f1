"""An environment for each server."""

import subprocess
import sys
from pathlib import Path

from rehost.sources.environments import pythons

from .workloads import HERE, STATE

_STOCK = ["transformers==5.27.1", "pillow"]
_SENTENCES = "sentence-transformers==6.3.0"
_TABULAR = ["scikit-learn==1.9.1", "xgboost-cpu==3.2.0"]
_REHOST = ["-c", f"{HERE.parent}/constraints.txt", "-e", f"{HERE.parent}[images]"]
PACKAGES = {
    "LitServe": ["litserve==0.2.19", _SENTENCES, *_STOCK],
    "TorchServe": ["torchserve==0.12.0", "pyyaml", _SENTENCES, *_STOCK],
    "Hugging Face toolkit": [
        "sagemaker-huggingface-inference-toolkit==2.6.0",
        "multi-model-server==1.1.11",
        "transformers==4.51.3",
        "sentence-transformers<5",
        "setuptools<80",
    ],
    "Hugging Face image": [
        "sagemaker-huggingface-inference-toolkit==2.4.1",
        "multi-model-server==1.1.11",
        "torch==2.1.0",
        "transformers==4.37.0",
        "numpy==1.24.4",
        "setuptools<80",
    ],
    "Ray Serve": ["ray[serve]==2.61.0", *_STOCK],
    "Infinity": ["infinity-emb[server,torch]==0.0.78"],
    "gunicorn": ["gunicorn[gevent]==27.0.1", "flask", *_TABULAR],
    "MLServer": ["mlserver==1.7.1", "mlserver-sklearn==1.7.1", "uvloop<0.22", *_TABULAR],
}
# Its own requirement is the build of xgboost with CUDA.
_WITHOUT_DEPENDENCIES = {"MLServer": "mlserver-xgboost==1.7.1"}


def folder_of(server: str) -> Path:
    return STATE / server.lower().replace(" ", "-")


def install(server: str) -> None:
    """Also for rehost, since transformers imports whatever else it finds beside itself."""
    folder = folder_of(server)
    if (folder / "installed").exists():
        return
    print(f"Installing {server}", flush=True)
    python, packages = [sys.executable, "-m"], PACKAGES.get(server, _REHOST)
    base = pythons.find("3.10") if server == "Hugging Face image" else pythons.servers()
    if base is None:
        sys.exit(f"The peer {server!r} needs Python 3.10. Install it, or choose other --peers.")
    subprocess.run(
        [*python, "uv", "venv", "-q", "--clear", "-p", base.executable, folder], check=True
    )
    if base.is_servers and _TABULAR[0] not in packages:
        # By pip, which unlike uv honours a local CPU build of torch.
        pip = [*python, "pip", "--python", folder / "bin/python", "install", "-q", "--no-deps"]
        subprocess.run([*pip, "--no-compile", "torch==2.13.0"], check=True)
        packages = ["torch==2.13.0", *packages]
    uv = [*python, "uv", "pip", "install", "-q", "--compile-bytecode", "-p", folder]
    subprocess.run([*uv, *packages], check=True)
    if alone := _WITHOUT_DEPENDENCIES.get(server):
        subprocess.run([*uv, "--no-deps", alone], check=True)
    (folder / "installed").touch()
