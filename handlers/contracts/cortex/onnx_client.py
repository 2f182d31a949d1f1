from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ....sources import layout
from ...errors import BadRequest
from ...runtimes.onnx_sessions import dtype_of, open_session
from .clients import RuntimeClient, VersionName
from .versions import Version


class OnnxClient(RuntimeClient):
    def predict(
        self, model_input: Any, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> list[Any]:
        model = self._get(model_name, model_version)
        inputs = model["signatures"]
        if not isinstance(model_input, dict):
            if len(inputs) > 1:
                raise BadRequest(
                    f"expected a dictionary with the keys {[each.name for each in inputs]}"
                )
            model_input = {inputs[0].name: model_input}
        for each in inputs:
            if each.name not in model_input:
                raise BadRequest(f"missing key '{each.name}' for model '{model['name']}'")
        feed = {each.name: _converted(model_input[each.name], each) for each in inputs}
        try:
            return model["session"].run([], feed)
        except Exception as error:
            if type(error).__name__ == "InvalidArgument":
                raise BadRequest(" ".join(str(error).split())) from None
            raise

    def get_model(
        self, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> dict[str, Any]:
        return self._get(model_name, model_version)

    @property
    def session(self) -> Any:
        return self.get_model()["session"]

    @property
    def sessions(self) -> dict[str, Any]:
        return {name: self.get_model(name)["session"] for name in self.metadata}

    def handler_signatures(self) -> tuple[Any, Any]:
        return self.session.get_inputs(), self.session.get_outputs()

    def _load(self, folder: Path, version: Version) -> dict[str, Any]:
        (file,) = (path for path in layout.files(folder) if path.suffix == ".onnx")
        session = open_session(str(file), self._placement)
        inputs = session.get_inputs()
        described = {each.name: {"shape": each.shape, "type": dtype_of(each)} for each in inputs}
        return {
            "name": version.name,
            "session": session,
            "signatures": inputs,
            "input_signatures": described,
        }


def _converted(value: Any, declared: Any) -> Any:
    if not declared.type.startswith("tensor("):
        return value
    dtype = np.dtype(dtype_of(declared))
    try:
        if isinstance(value, np.ndarray) and (value.dtype.kind in "biuf") != (dtype.kind in "biuf"):
            raise TypeError(f"it is {value.dtype}")
        array = np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRequest(
            f"the input '{declared.name}' must be {dtype}: {str(error)[:200]}"
        ) from None
    # Cortex treats an unnamed dimension as 1, which fails for several rows. Try that first, and
    # then let the dimension have any size.
    for unnamed in (1, -1):
        shape = [d if isinstance(d, int) else unnamed if d is None else -1 for d in declared.shape]
        if shape.count(-1) > 1 or (not shape and array.size != 1):
            return array
        try:
            return array.reshape(shape)
        except ValueError:
            continue
    raise BadRequest(
        f"the input '{declared.name}' has the shape {list(array.shape)}, and the model takes "
        f"{declared.shape}"
    )
