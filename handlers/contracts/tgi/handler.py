"""TGI's routes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from ....configs import Address
from ....sources import HUB_COMMIT_VARIABLE
from ...errors import RequestError
from ...interface import CHAT, COMPLETIONS, Handler, Request, Response
from ...runtimes.generation import GenerationHandler
from ...worker.placement import LoadInputs
from ..container import entry, hub
from . import bodies, files, launcher, native, replies
from .errors import Unreadable, as_tgi_error
from .generating import Model
from .openai import OpenAi
from .releases import Release


def load(given: LoadInputs) -> Handler:
    return TgiHandler(given)


class TgiHandler(GenerationHandler):
    def __init__(self, given: LoadInputs) -> None:
        archive, env = given.archive, given.archive.env
        name, release = env.get("HF_MODEL_ID"), Release(archive.image_version)
        folder = hub.model_dir(given, name, runs_code=launcher.trusts_remote_code(env))
        limits = launcher.limits(env, hub.config(folder), release)
        settings = launcher.engine_settings(env, given.placement.gpus, limits.max_total_tokens)
        super().__init__(given, folder, settings)
        model = self._model = Model(self.engine, folder, limits, release)

        if hub.is_repository(archive, name):
            commit = env.get(HUB_COMMIT_VARIABLE)
        elif archive.from_hub and archive.origin:
            name, commit = Address(archive.options.source).repository, archive.origin.name
        else:
            name = commit = None
        model_id, task = name or entry.MODEL_DIR, files.hub_task(folder) if name else None
        self._echoes = task == "text-generation" if task else release.since(1, 4, 2)
        self._is_chat_only = release.since(1, 4) and launcher.flag(env, "MESSAGES_API_ENABLED")
        openai = self._openai = OpenAi(model, model_id)
        self._posts: dict[str, Callable[[Mapping[str, Any]], Response]] = {
            "": self._invoke,
            "/generate": lambda body: native.answer(model, body, streams=False),
            "/generate_stream": lambda body: native.answer(model, body, streams=True),
            "/tokenize": self._tokenize,
            "/chat_tokenize": openai.tokenize_chat,
            CHAT: openai.chat,
            COMPLETIONS: openai.complete,
        }
        listed = {"id": model_id, "object": "model", "created": 0, "owned_by": model_id}
        self._gets = {
            "/health": None,
            "/v1/models": {"object": "list", "data": [listed]},
            "/info": {
                "model_id": model_id,
                "model_sha": commit,
                "model_pipeline_tag": task,
                **asdict(limits),
                "max_input_length": limits.max_input_tokens,  # the key's name in older releases
                "version": release.name,
            },
        }

    def serves(self, method: str, path: str) -> bool:
        return path in {"POST": self._posts, "GET": self._gets}.get(method, ())

    def handle(self, request: Request) -> Response:
        if request.method == "POST":
            return self._posts[request.path](bodies.parse(request))
        return replies.whole(found) if (found := self._gets[request.path]) else Response()

    def describe(self) -> dict[str, Any]:
        release = self._model.release
        return {"tgi": release.name if release.is_known else "unknown", **super().describe()}

    def error_response(self, error: RequestError, request: Request) -> Response:
        if isinstance(error, Unreadable):
            return Response(error.message.encode(), "text/plain; charset=utf-8", error.status)
        return replies.failure(as_tgi_error(error))

    def _invoke(self, body: Mapping[str, Any]) -> Response:
        """Route /invocations: by MESSAGES_API_ENABLED before 2.4, and by the body's keys since."""
        if not self._model.release.since(2, 4):
            if self._is_chat_only:
                return self._openai.chat(body)
            if "messages" in body and "inputs" not in body:
                raise bodies.mistyped(
                    "missing field `inputs`. This release takes `messages` on /v1/chat/completions,"
                    " and here only with MESSAGES_API_ENABLED=true."
                )
        elif "inputs" not in body and "messages" in body:
            return self._openai.chat(body)
        elif "inputs" not in body and "prompt" in body:
            return self._openai.complete(body)
        return native.answer(self._model, body, echoes=self._echoes)

    def _tokenize(self, body: Mapping[str, Any]) -> Response:
        inputs = bodies.read(body, bodies.GENERATE, self._model.release)["inputs"]
        return replies.whole(native.tokenize(self._model, inputs))
