"""Hosts an engine in a worker, so that a contract only has to read requests and write replies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...interface import Handler, Response
from ...worker.placement import LoadInputs
from .engine import Engine
from .settings import EngineSettings, uses_vllm


class GenerationHandler(Handler):
    """`handle` runs on the main thread, and other requests run whenever it waits for a token."""

    batched = True

    def __init__(self, given: LoadInputs, model_dir: Path, settings: EngineSettings) -> None:
        settings.check(given.archive.env)
        if uses_vllm(given.archive.env):
            from .vllm import VllmEngine

            self.engine: Engine = VllmEngine(given, model_dir, settings)
            self.starts_a_program, self.stop_s = True, VllmEngine.stop_s
        else:
            from .local import TransformersEngine

            self.engine = TransformersEngine.load(given, model_dir, settings)
        self.batching = self.engine.batching

    def describe(self) -> dict[str, Any]:
        return self.engine.describe()

    def host(self, serve: Callable[[], None]) -> None:
        self.engine.host(serve)

    def close(self) -> None:
        self.engine.close()


def streamed(chunks: Iterator[bytes], content_type: str) -> Response:
    """The first chunk is made here, so that an early failure still gets its status."""
    return Response(b"", content_type, chunks=chain(list(islice(chunks, 1)), chunks))
