"""The file that the default `model_fn` loads."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from pathlib import Path

from ....configs import LoadError
from ....sources import layout


def saved_model(folder: Path) -> Path:
    files = [path for path in layout.entries(folder) if path.suffix in (".pt", ".pth")]
    files = [path for path in files if path.name == "model.pt"] or files
    if len(files) != 1:
        raise LoadError(
            "Without a model_fn the archive needs model.pt, or exactly one .pt or .pth file; "
            f"it has {', '.join(path.name for path in files) or 'none'}."
        )
    if not is_torchscript(files[0]):
        raise LoadError(
            f"{files[0].name} is not a TorchScript model, the only kind that the default model_fn "
            "loads. Give as `script` a file whose model_fn(model_dir) builds the model and loads "
            "these weights, or save the model with torch.jit.save."
        )
    return files[0]


def is_torchscript(path: Path) -> bool:
    """Whether the file is TorchScript. torch.save also writes a zip, but without constants.pkl."""
    with suppress(zipfile.BadZipFile, IsADirectoryError), zipfile.ZipFile(path) as saved:
        return any(name.endswith("/constants.pkl") for name in saved.namelist())
    return False
