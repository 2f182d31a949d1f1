"""Serves a script's hooks, with the container's defaults for those that it leaves out."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ... import acceleration, timing
from ...batching import scheduler
from ...codecs import media, text
from ...errors import BadRequest, RequestError, UnsupportedContentType
from ...interface import Handler, Request, Response
from ...worker import usercode
from ...worker.placement import LoadInputs
from . import entry, hooks
from .context import Context, Exchange
from .defaults import Defaults


class ScriptHandler(Handler):
    def __init__(self, given: LoadInputs, defaults: Defaults) -> None:
        archive, module = given.archive, given.script and usercode.import_file(given.script)
        self._defaults = defaults
        self._context = Context(archive, given.placement)
        found = {name: getattr(module, name) for name in entry.HOOKS if getattr(module, name, None)}
        entry.check_combination(found, f"{module.__name__}.py" if module else "")
        defaults.own = set(found)
        own = self._own = {
            name: hooks.bind(
                name, defaults.hook_arguments(name, hook), self._context, defaults.counts_parameters
            )
            for name, hook in found.items()
        }

        model_dir = str(defaults.model_dir)
        if "pre_model_fn" in own:
            own["pre_model_fn"](model_dir)
        self._model = own.get("model_fn", defaults.model_fn)(model_dir)
        self._speedup = acceleration.accelerate(self._model, archive.options, module)
        if "predict_batch_fn" in own:
            own["predict_fn"] = hooks.one_at_a_time(
                own["predict_batch_fn"], archive.options.batch, self._context
            )
        defaults.adopt(self._model, own)
        if "model_warmup_fn" in own:
            own["model_warmup_fn"](model_dir, self._model)

        self._decode = defaults.input_fn
        if "input_fn" in own:
            self._decode = hooks.as_decoder("input_fn", own["input_fn"])
        self._predict = own.get("predict_fn", defaults.predict_fn)
        self._encode = own.get("output_fn", defaults.output_fn)
        self._transform = self._own_transform if "transform_fn" in own else self._default_transform
        self.batched, self.batching = self._choose_batching(archive.options.batch.merge)
        self.is_tabular = self.batched and self._speedup.stacks_rows and own.keys() <= {"model_fn"}
        opted_in = archive.options.batch.merge or "predict_batch_fn" in own
        self._guards_output = "output_fn" in own and not opted_in
        stated = getattr(module, "execution_parameters_fn", None)
        with defaults.around(Request(method="GET", path="/execution-parameters")):
            self._facts = {"executionParameters": defaults.as_data(stated())} if stated else {}

    def handle(self, request: Request) -> Response:
        (exchange,) = self._context.begin([request])
        accept = request.headers.get("accept", "")
        if accept in ("", "*/*"):
            accept = self._defaults.accept
        timing.stage("decode")
        try:
            with self._defaults.around(request):
                result = self._transform(*self._defaults.hook_input(request), accept)
                return self._reply(result, accept, exchange)
        except Exception as error:
            if stated := hooks.stated(error):
                raise stated from error
            raise

    def describe(self) -> dict[str, Any]:
        served = ["model_fn", *(() if "transform_fn" in self._own else entry.REQUEST_HOOKS)]
        origins = {**dict.fromkeys(served, "default"), **dict.fromkeys(self._own, "script")}
        if "predict_batch_fn" in origins:
            del origins["predict_fn"]
        return {
            "hooks": origins,
            **self._speedup.describe(),
            **self._defaults.describe(),
            **self._facts,
        }

    def error_response(self, error: RequestError, request: Request) -> Response:
        return self._defaults.error_response(error, request)

    def _default_transform(self, body: text.Body, content_type: str | None, accept: str) -> Any:
        data = self._decode(body, content_type)
        timing.stage("model")
        prediction = self._predict(data, self._model)
        timing.stage("encode")
        # The script's output_fn may call the model, even later as a generator, so the request must
        # not pause for another batch.
        if self._guards_output:
            scheduler.never_pause_again()
        try:
            return self._encode(prediction, accept)
        except UnsupportedContentType as error:
            # The toolkits raise the same exception for a bad Accept and a bad Content-Type.
            error.status = 406
            raise

    def _own_transform(self, body: text.Body, content_type: str | None, accept: str) -> Any:
        timing.stage("model")
        try:
            return self._own["transform_fn"](self._model, body, content_type, accept)
        except json.JSONDecodeError as error:
            if body not in (error.doc, error.doc.encode(errors="replace")):
                raise
            raise BadRequest(f"The body is not valid JSON: {error}.") from error

    def _reply(self, result: Any, accept: str, exchange: Exchange) -> Response:
        result, content_type = self._defaults.unpacked(result, accept)
        # Produce the first chunk now, so that an early failure can still set the status.
        first = list(islice(result, 1)) if isinstance(result, Iterator) else None
        response = exchange.response()
        if first is None:
            self._defaults.finish(result, accept, response)
        else:
            response.chunks = map(text.as_bytes, chain(first, result))
            response.content_type = media.label(accept, self._defaults.accept)
        response.content_type = content_type or response.content_type
        return response

    def _choose_batching(self, merge: bool) -> tuple[bool, str]:
        """Return whether to batch, and a description of the decision.

        Unless the user opts in, a request may pause for a batch only before any of the script's
        code has seen it.
        """
        if "predict_batch_fn" in self._own:
            return True, "the script's predict_batch_fn takes the items of several requests"
        own = [name for name in (*entry.REQUEST_HOOKS, "transform_fn") if name in self._own]
        batching = self._defaults.batching or self._speedup.batching
        if not batching:
            return False, "not batched: no exact way to join this model's calls is known"
        if not self._defaults.batching:
            own += dict.fromkeys(self._speedup.own_classes)
        if own in ([], ["output_fn"]):
            return True, batching
        if merge:
            return True, f"merged, {batching}"
        return False, (
            f"not batched: the script's {', '.join(own)} may rely on running alone; "
            "if it keeps no request's state in a global, set batch.merge"
        )
