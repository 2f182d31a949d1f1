"""What rolling batch and async mode share: the engine, the routes and the errors."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from ...codecs import media, text
from ...errors import RequestError
from ...interface import CHAT, COMPLETIONS, Request, Response
from ...runtimes.generation import GenerationHandler
from ...worker.placement import LoadInputs
from ..container import hub
from . import formats, options, properties, service
from .openai import Vllm, line


class Generating(GenerationHandler):
    mode: str

    def __init__(self, given: LoadInputs) -> None:
        found = self.properties = properties.read(given.archive)
        settings = options.engine_settings(found, given.archive.env, given.placement.gpus)
        folder = properties.weights(given, found, runs_code=settings.trust_remote_code)
        super().__init__(given, folder, settings)
        if template := options.chat_template(found):
            self.engine.tokenizer.chat_template = template
        self.name = found.option("served_model_name") or "lmi"
        self.usual = options.usual_sampling(found, hub.config(folder, "generation_config.json"))
        # A tuned model's tokenizer often names an end token that its generation_config lacks.
        self.ends = {self.engine.tokenizer.eos_token_id} - {None}
        if not (found.is_before(28) or given.parsed["backend"] == "scheduler"):
            self.ends.update(self.engine.eos_ids)
        self._openai = Vllm(self.engine, self.name, self.usual, self.ends)

    def serves(self, method: str, path: str) -> bool:
        return method == "POST" and path in ("", CHAT, COMPLETIONS)

    def handle(self, request: Request) -> Response:
        if request.path:
            body = text.read_json(request.body, request.content_type)
            return self._openai.answer(body, is_chat=request.path == CHAT)
        inputs = service.read(request)
        try:
            body = formats.decode(inputs, inputs.get_property("Content-Type"))
        except Exception as error:
            raise service.failure(error) from None
        if not isinstance(body, dict):
            raise unreadable('The body must be a JSON object such as {"inputs": "some text"}.')
        if body.get("adapters"):
            raise unreadable("Adapters are not supported. Deploy the merged model.")
        return self.invoke(body)

    @abstractmethod
    def invoke(self, body: dict[str, Any]) -> Response:
        """Answer a request to /invocations."""

    def describe(self) -> dict[str, Any]:
        release = self.properties.release
        shown = {"lmi": f"0.{release}" if release else "unknown", "mode": self.mode}
        return {**shown, **super().describe()}

    def error_response(self, error: RequestError, request: Request) -> Response:
        if request.path:
            return super().error_response(error, request)
        status = service.FAILED if error.status == 500 else error.status
        # The message may quote a lone surrogate from the request, which UTF-8 cannot encode.
        message = error.message.encode(errors="replace").decode()
        return Response(line({"code": status, "error": message}, ""), media.JSON, status)


def unreadable(reason: str) -> RequestError:
    return RequestError(reason, service.FAILED)


def prompt_and_parameters(body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    prompt, parameters = body.get("inputs"), body.get("parameters") or {}
    if isinstance(prompt, list) and len(prompt) == 1:  # A text/plain body decodes to such a list.
        (prompt,) = prompt
    if not (prompt and isinstance(prompt, str)):
        raise unreadable("`inputs` must be one text, which is not empty.")
    if not isinstance(parameters, dict):
        raise unreadable("`parameters` must be a JSON object.")
    return prompt, {key: value for key, value in parameters.items() if value is not None}
