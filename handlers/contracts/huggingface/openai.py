"""OpenAI's embeddings, completions and chat, answered by a pipeline's model and tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ... import timing
from ...codecs import media, text
from ...errors import BadRequest
from ...interface import CHAT, EMBEDDINGS, Request, Response
from ...runtimes.generation.local import TransformersEngine
from ...runtimes.openai import embeddings
from ...runtimes.openai.completions import Completions
from ...runtimes.openai.options import Options
from . import payloads, settings


def answer(request: Request, pipeline: Any, model_dir: Path, speedup: Any) -> Response:
    timing.stage("decode")
    body = text.read_json(request.body, request.content_type)
    task = getattr(pipeline, "task", None)
    if request.path == EMBEDDINGS and task == "feature-extraction":
        found = embeddings.answer(Options(body), pipeline, model_dir)
        return Response(payloads.write_json(found).encode(), media.JSON)
    if request.path != EMBEDDINGS and task in ("text-generation", "text2text-generation"):
        # Before 4.17, `generate` silently ignores the logits processor and the stopping criteria.
        settings.require_transformers((4, 17), "This route")
        engine = TransformersEngine(pipeline.model, pipeline.tokenizer, speedup)
        return Completions(engine).answer(body, is_chat=request.path == CHAT)
    needed = "feature-extraction" if request.path == EMBEDDINGS else "text-generation"
    raise BadRequest(f"{request.path} needs a model with the task {needed}. This has {task}.")
