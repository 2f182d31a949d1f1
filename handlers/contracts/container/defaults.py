"""The generic toolkit's default hooks and behaviour. Each framework's contract subclasses them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ....configs import LoadError
from ...batching.scheduler import DEFAULT_MAX_ROWS
from ...batching.stacking import Stacking
from ...codecs import arrays, media, text
from ...errors import RequestError
from ...interface import Request, Response
from ...planning.archive import Archive
from ...worker.placement import Placement
from . import guess
from .hooks import Hook


class Defaults:
    # Set by `adopt` when the default `predict_fn` batches the calls of concurrent requests.
    batching: str | None = None
    # Whether a hook's only extra parameter gets the context, whatever the parameter is called.
    counts_parameters = False
    # Whether every tuple whose second item is a string is read as (body, content_type).
    unpacks_tuples = True
    own: Collection[str] = ()  # the names of the script's hooks

    def __init__(self, archive: Archive, placement: Placement) -> None:
        self.archive = archive
        self.placement = placement
        self.model_dir = archive.root
        self.is_guess = guess.is_guess(archive)
        self.accept = archive.env.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT") or media.JSON

    def model_fn(self, model_dir: str) -> Any:
        raise LoadError(
            "The script must define model_fn(model_dir): this contract has no default for it."
        )

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        return self.decode(body, content_type)

    def decode(self, body: text.Body, content_type: str | None, float32: bool = False) -> Any:
        """Decode a body as an array.

        With `float32`, JSON and CSV must be numeric and become float32.
        """
        array = arrays.decode(body, content_type, numeric=float32)
        if media.essence(content_type) not in (media.JSON, media.CSV):
            return array
        # With a default predict_fn, the model shows which container it ran in. With the script's
        # own it does not, so refuse input that the containers would round differently.
        if self.is_guess and "predict_fn" in self.own:
            guess.refuse_rounding(array)
        return array.astype("float32") if float32 else array

    def predict_fn(self, data: Any, model: Any) -> Any:
        raise NotImplementedError

    def output_fn(self, prediction: Any, accept: str) -> Any:
        chosen = media.choose(accept, arrays.ENCODABLE)
        return arrays.encode(prediction, chosen), chosen

    def adopt(self, model: Any, own: Mapping[str, Hook]) -> None:
        """Inspect the loaded model and the script's hooks.

        Raises `LoadError` if they cannot be served.
        """
        if (
            type(self).predict_fn is Defaults.predict_fn
            and not {"predict_fn", "transform_fn"} & own.keys()
        ):
            raise LoadError(
                "The script must define predict_fn or transform_fn: the generic contract has no "
                "default. For a framework's, set `contract` to pytorch, sklearn or huggingface."
            )

    def stacked(self, predict: Hook) -> Hook:
        """With `batch.merge`, wrap `predict` to take concurrent requests' rows as one array."""
        batch = self.archive.options.batch
        if not batch.merge:
            return predict
        stacking = Stacking(predict, batch.max_size or DEFAULT_MAX_ROWS)
        self.batching = (
            f"stacked: up to {stacking.batched.max_rows} rows of equal shape share a call"
        )
        return stacking

    def hook_arguments(self, name: str, hook: Hook) -> Hook:
        """Adapt a script's hook, if this container calls it with different arguments."""
        return hook

    def hook_input(self, request: Request) -> tuple[text.Body, str | None]:
        """Return the body and content type to pass to the hooks.

        The body is decoded to text only if the type is exactly application/json or text/csv.
        """
        if request.content_type in (media.JSON, media.CSV):
            return text.decode(request.body), request.content_type
        return bytearray(request.body), request.content_type

    def around(self, request: Request) -> AbstractContextManager[Any]:
        """Return a context manager that sets up the state the original server gave the hooks."""
        return nullcontext()

    def unpacked(self, result: Any, accept: str) -> tuple[Any, str | None]:
        """Split a hook's result into its body and its content type, if it states one."""
        if isinstance(result, tuple) and len(result) > 1 and isinstance(result[1], str):
            is_pair = len(result) == 2 and (result[1] == accept or media.is_media_type(result[1]))
            if is_pair or self.unpacks_tuples:
                return result[0], media.label(result[1], self.accept)
        return result, None

    def finish(self, result: Any, accept: str, response: Response) -> None:
        """Write a hook's result into the response, with a content type derived from `accept`."""
        response.body = text.as_bytes(result)
        response.content_type = media.label(accept, self.accept)

    def as_data(self, result: Any) -> Any:
        """Encode a hook's result as a JSON reply, and return that reply parsed."""
        response = Response()
        self.finish(result, media.JSON, response)
        return text.read_json(response.body)

    def error_response(self, error: RequestError, request: Request) -> Response:
        return Response.of_error(error, request.id)

    def describe(self) -> dict[str, Any]:
        return {}
