"""The engine as a child process: `vllm serve` on loopback, given token ids and giving them back."""

from __future__ import annotations

import json
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import transformers

from ....configs import LoadError
from ... import secrets
from ...batching.scheduler import BatchedCall
from ...errors import BadRequest, RequestError
from ...worker.placement import LoadInputs
from ..program import Program
from .engine import Engine, GenerationRequest, Token
from .settings import VLLM_VARIABLE, EngineSettings

_MODEL_NAME = "model"
_USUAL_SEQUENCES = 256
_POLL_S = 0.01  # The longest that a new request waits while no tokens arrive.


class VllmEngine(Engine):
    stop_s = 30

    def __init__(self, given: LoadInputs, model_dir: Path, settings: EngineSettings) -> None:
        trust: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(model_dir, **trust)
        try:
            generation_config = transformers.GenerationConfig.from_pretrained(model_dir)
        except OSError:
            generation_config = transformers.GenerationConfig.from_model_config(config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir, **trust)
        super().__init__(tokenizer, config, generation_config, settings.max_total_tokens)
        if self.is_encoder_decoder:
            raise LoadError("vLLM is not used for encoder-decoders. Use transformers' engine.")
        if settings.gpus > max(given.placement.gpus, 1):
            name = settings.names.get("gpus", "gpus")
            raise LoadError(f"{name} asks for {settings.gpus} GPUs. Set `gpus: {settings.gpus}`.")
        options, self._settings = given.archive.options, settings
        at_once = options.batch.max_size or settings.max_sequences or _USUAL_SEQUENCES
        self.batching = f"left to vLLM, which gets up to {at_once} texts at once"
        self._news, self._timeout_s = threading.Event(), options.timeout_s
        self._poll = BatchedCall(self._wait_for_news, at_once, is_step=True)
        self._key = os.urandom(24).hex()
        secrets.register([self._key])
        self._program = Program("vllm", "/health", options.timeout_s)
        self._start(given.archive.env.get(VLLM_VARIABLE) or "vllm", model_dir, at_once)

    def describe(self) -> dict[str, Any]:
        return {"engine": "vllm"}

    def host(self, serve: Callable[[], None]) -> None:
        self._program.host(serve)

    def close(self) -> None:
        self._program.stop(self.stop_s)

    def _start(self, program: str, model_dir: Path, at_once: int) -> None:
        settings = self._settings
        arguments = {
            "max_num_seqs": at_once,
            "max_model_len": self.max_total_tokens,
            "max_num_batched_tokens": settings.max_prefill_tokens,
            "tensor_parallel_size": settings.gpus,
            "gpu_memory_utilization": settings.gpu_memory_share,
            "dtype": settings.dtype,
            "quantization": settings.quantize,
            "trust_remote_code": "true" if settings.trust_remote_code else None,
            "logprobs_mode": "processed_logprobs" if settings.processed_logprobs else None,
            "generation_config": "vllm",  # Or the model's max_new_tokens would cut every text.
            **settings.vllm_arguments,
            "host": "127.0.0.1",
            "port": self._program.port,
            "served_model_name": _MODEL_NAME,
        }
        flags = [_flag(name, value) for name, value in arguments.items() if value is not None]
        # The program may have an environment of its own, which this worker's packages would spoil.
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env.update(VLLM_API_KEY=self._key, VLLM_NO_USAGE_STATS="1")
        try:
            self._program.start([program, "serve", str(model_dir), *flags], model_dir, env)
        except OSError as error:
            raise LoadError(
                f"{program} cannot be started: {error.strerror}. Install vLLM on every node, in an "
                f"environment of its own, and set {VLLM_VARIABLE} to the path of its `vllm`."
            ) from None
        self._program.wait_until_healthy()

    def _tokens(self, request: GenerationRequest) -> Generator[Token, None, None]:
        if request.temperature and request.typical_p < 1:
            raise BadRequest("vLLM cannot honour typical_p. Leave it out.")
        own = self._settings.uses_generation_config and self.generation_config.repetition_penalty
        wants_logprobs = request.logprobs or request.top_n
        # Every key is stated, or vLLM would take it from the model's generation_config.
        body = {
            "prompt": list(request.prompt),
            "max_tokens": request.max_new_tokens,
            "min_tokens": min(request.min_new_tokens, request.max_new_tokens),
            "temperature": request.temperature,
            "top_k": max(request.top_k or 0, 0),
            "top_p": max(request.top_p, 1e-9),
            "min_p": request.min_p,
            "seed": None if request.seed is None else (request.seed + 2**63) % 2**64 - 2**63,
            "repetition_penalty": request.repetition_penalty or own or 1,
            "frequency_penalty": request.frequency_penalty,
            "presence_penalty": request.presence_penalty,
            "logit_bias": dict(request.logit_bias) or None,
            "ignore_eos": True,
            "stop_token_ids": self._ends(request),
            "logprobs": request.top_n if wants_logprobs else None,
        }
        with closing(self._choices(body)) as choices:
            for choice in choices:
                for index, chosen in enumerate(choice["token_ids"]):
                    token = Token(chosen)
                    if wants_logprobs:
                        token.logprob = choice["logprobs"]["token_logprobs"][index]
                        token.top = _likeliest(choice["logprobs"]["top_logprobs"][index])
                        token.top = token.top[: request.top_n]
                    yield token
        raise RequestError("vLLM ended the text early.", 502)

    def _score(self, prompt: Sequence[int]) -> Sequence[float | None]:
        body = {"prompt": list(prompt), "max_tokens": 1, "echo": True, "logprobs": 0}
        scores = [s for choice in self._choices(body) for s in choice["logprobs"]["token_logprobs"]]
        return scores[: len(prompt)]

    def _choices(self, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """A thread reads the reply, so that this request can pause while it waits."""
        arrived: deque[Any] = deque()
        self._poll([True])  # Waits while vLLM already has the maximum number of texts.
        connection = self._program.connection(self._timeout_s)
        with self._program.failures_named():
            connection.connect()
        own_socket = connection.sock
        threading.Thread(target=self._read, args=[connection, body, arrived], daemon=True).start()
        try:
            while True:
                while not arrived:
                    self._poll(arrived)
                if (news := arrived.popleft()) is None:
                    return
                if isinstance(news, Exception):
                    raise news
                yield news
        finally:
            with suppress(OSError):  # vLLM frees a text's place when its connection closes.
                own_socket.shutdown(socket.SHUT_RDWR)

    def _wait_for_news(self, queues: list[Any]) -> list[Any]:
        self._news.clear()
        if not any(queues):
            self._news.wait(_POLL_S)
        return queues

    def _read(self, connection: HTTPConnection, body: dict[str, Any], arrived: deque[Any]) -> None:
        try:
            with closing(connection), self._program.failures_named():
                for event in self._events(connection, body):
                    arrived.extend(event["choices"])
                    self._news.set()
            arrived.append(None)
        except Exception as error:
            arrived.append(error)
        self._news.set()

    def _events(self, connection: HTTPConnection, body: dict[str, Any]) -> Iterator[Any]:
        fixed = dict.fromkeys(("stream", "return_token_ids", "return_tokens_as_token_ids"), True)
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        content = json.dumps({"model": _MODEL_NAME, **body, **fixed})
        connection.request("POST", "/v1/completions", content, headers)
        with connection.getresponse() as reply:
            if reply.status != 200:
                said = f"vLLM answered {reply.status}: {reply.read(600).decode(errors='replace')}"
                raise BadRequest(said) if reply.status == 400 else RequestError(said, 502)
            for line in reply:
                if line.startswith(b"data: {"):
                    event = json.loads(line[len(b"data: ") :])
                    if "choices" not in event:
                        raise RequestError(f"vLLM failed: {str(event)[:600]}", 502)
                    yield event


def _flag(name: str, value: Any) -> str:
    name, switch = name.replace("_", "-"), str(value).lower()
    return {"true": f"--{name}", "false": f"--no-{name}"}.get(switch, f"--{name}={value}")


def _likeliest(logprobs: dict[str, float]) -> list[Token]:
    """The keys are such as "token_id:13"."""
    tokens = [Token(int(key.rpartition(":")[2]), logprob=value) for key, value in logprobs.items()]
    return sorted(tokens, key=lambda token: -(token.logprob or 0))
