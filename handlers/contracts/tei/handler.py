"""TEI's routes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import orjson
import torch

from ....sources import HUB_COMMIT_VARIABLE
from ... import timing
from ...codecs import limits, media
from ...errors import RequestError
from ...interface import EMBEDDINGS, Handler, Request, Response
from ...runtimes.openai import embeddings
from ...worker.placement import LoadInputs
from ..container import hub
from . import bodies, errors, settings
from .bodies import Body, Input
from .model import Model
from .tokenizing import Options, Tokenizer, Tokens

_OPENAI_ROUTES = (EMBEDDINGS, "/embeddings")
_DIRECTIONS = ("Right", "Left", "right", "left")


def load(given: LoadInputs) -> Handler:
    return _Handler(given)


class _Handler(Handler):
    batched = True

    def __init__(self, given: LoadInputs) -> None:
        archive = self._archive = given.archive
        folder = hub.model_dir(given, archive.env.get("HF_MODEL_ID"))
        self._settings = settings.of(archive, folder)
        self._release = self._settings.release
        self._tokenizer = Tokenizer(folder, self._settings)
        self._model = Model(folder, self._settings, archive.options, given.placement.device)
        self.batching = self._model.batching
        self._routes = {
            "/embed": self._embed,
            "/embed_all": self._embed_all,
            "/embed_sparse": self._embed_sparse,
            "/similarity": self._similarity,
            "/predict": self._predict,
            "/rerank": self._rerank,
            "/tokenize": self._tokenize,
            "/decode": self._decode,
            **dict.fromkeys(_OPENAI_ROUTES, self._openai),
        }
        self._routes[""] = self._routes["/"] = self._routes[self._settings.route]
        # Run the model once, so that a broken one fails at load, as in TEI, and not on a request.
        self._model.pooled([Tokens([0], [0])])

    def serves(self, method: str, path: str) -> bool:
        return path in {"POST": self._routes, "GET": ("/health", "/info")}.get(method, ())

    def handle(self, request: Request) -> Response:
        if request.path == "/health":
            return Response()
        if request.path == "/info":
            return _json(self._info())
        timing.stage("decode")
        return _json(self._routes[request.path](bodies.read(request, self._release)))

    def error_response(self, error: RequestError, request: Request) -> Response:
        is_server_error = error.status >= 500
        status = self._release.status("Backend") if is_server_error else error.status
        kind = getattr(error, "error_type", "Backend" if is_server_error else "Validation")
        if request.path in _OPENAI_ROUTES:
            return _json({"message": error.message, "code": status, "type": kind}, status)
        return _json({"error": error.message, "error_type": kind}, status)

    def describe(self) -> dict[str, Any]:
        own = self._settings
        steps = own.pooling and ", then ".join([f"{own.pooling} pooling", *own.dense])
        found = {
            "task": f"{own.kind}, by {steps}" if steps else own.kind,
            "hubCommit": self._archive.env.get(HUB_COMMIT_VARIABLE),
        }
        return {
            **{k: value for k, value in found.items() if value},
            **self._model.speedup.describe(),
        }

    def _embed(self, body: Body) -> Any:
        inputs, options = body.inputs("inputs"), self._options(body)
        normalizes, size = body.flag("normalize", True), body.count("dimensions")
        return self._vectors(inputs, options, normalizes, size)[0]

    def _openai(self, body: Body) -> Any:
        inputs, size = body.inputs("input"), body.count("dimensions")
        encoding = body.choice("encoding_format", embeddings.ENCODINGS)
        options = Options(self._settings.default_prompt, self._settings.truncates)
        vectors, count = self._vectors(inputs, options, True, size)
        return embeddings.reply(vectors, encoding, self._settings.served_name, count)

    def _embed_all(self, body: Body) -> Any:
        inputs, options = body.inputs("inputs"), self._options(body)
        self._require(not self._is_splade, "`embed_all` is not available for SPLADE models")
        self._require_embedder()
        texts = self._encode(inputs, options)
        count = sum(len(each.ids) for each in texts)
        limits.require(count * self._model.width, limits.MAX_VALUES, "values")
        return list(map(self._finite, self._model.unpooled(texts)))

    def _embed_sparse(self, body: Body) -> Any:
        inputs, options = body.inputs("inputs"), self._options(body)
        self._require(self._is_splade, "Model is not an embedding model with SPLADE pooling")
        return [
            [{"index": index, "value": row[index]} for index in row.nonzero()[0]]
            for row in self._vectors(inputs, options, False, None)[0]
        ]

    def _similarity(self, body: Body) -> Any:
        given = body.part("inputs", True)
        source, others = given.text("source_sentence"), given.texts("sentences")
        options = self._options(body.part("parameters", False))
        self._check_count(others, "inputs.sentences")
        vectors = self._finite(
            _normalized(self._vectors([source, *others], options, False, None)[0])
        )
        return vectors[1:] @ vectors[0]

    def _predict(self, body: Body) -> Any:
        inputs, is_batch = body.sequences("inputs")
        labels = self._settings.labels
        self._require(bool(labels), "Model is not a classifier model")
        found = [
            [{"score": row[index], "label": labels[index]} for index in _best_first(row)]
            for row in self._scores(body, inputs)
        ]
        return found if is_batch else found[0]

    def _rerank(self, body: Body) -> Any:
        query, texts = body.text("query"), body.texts("texts")
        has_text = body.flag("return_text", False)
        self._check_count(texts, "texts")
        self._require(self._settings.kind == "reranker", "model is not a re-ranker model")
        scores = self._scores(body, [(query, text) for text in texts])[:, 0]
        return [
            {"index": index, **({"text": texts[index]} if has_text else {}), "score": scores[index]}
            for index in _best_first(scores)
        ]

    def _tokenize(self, body: Body) -> Any:
        texts, prompt = body.one_or_more_texts("inputs"), self._prompt(body)
        adds_special = body.flag("add_special_tokens", True)
        self._check_count(texts, "inputs")
        return [self._tokenizer.pieces(text, prompt, adds_special) for text in texts]

    def _decode(self, body: Body) -> Any:
        lists, skips_special = body.id_lists("ids"), body.flag("skip_special_tokens", True)
        self._check_count(lists, "ids")
        return [self._tokenizer.decode(ids, skips_special) for ids in lists]

    def _info(self) -> dict[str, Any]:
        own, env, options = self._settings, self._archive.env, self._archive.options
        details = {
            "id2label": {str(number): label for number, label in enumerate(own.labels)},
            "label2id": {label: number for number, label in enumerate(own.labels)},
        }
        return {
            "model_id": own.model_id,
            "model_sha": env.get("HF_MODEL_REVISION"),
            "model_dtype": self._model.dtype,
            "served_model_name": own.served_name,
            "model_type": {
                own.kind: {"pooling": own.pooling.replace("-", "_")} if own.pooling else details
            },
            "max_concurrent_requests": options.every_key["max_queue"],
            "max_input_length": own.max_tokens,
            "max_batch_tokens": int(env.get("MAX_BATCH_TOKENS", 16384)),
            "max_batch_requests": options.batch.max_size,
            "max_client_batch_size": own.max_inputs,
            "auto_truncate": own.truncates,
            "tokenization_workers": 1,
            "version": ".".join(map(str, self._release.version)) or "unknown",
            "sha": None,
            "docker_label": None,
        }

    def _vectors(
        self, inputs: Sequence[Input], options: Options, normalizes: bool, size: int | None
    ) -> tuple[Any, int]:
        """Return the pooled vectors and the total number of input tokens."""
        self._require_embedder()
        is_allowed = not (normalizes and self._is_splade)
        self._require(is_allowed, "`normalize` is not available for SPLADE models")
        if size == 0:
            raise errors.invalid(self._release, "`dimensions` should be positive")
        texts = self._encode(inputs, options)
        vectors = self._model.pooled(texts)
        if size and size > vectors.shape[1]:
            message = "`dimensions` should be smaller than the maximum embedding dimension."
            raise errors.invalid(self._release, message)
        vectors = numpy.ascontiguousarray(vectors[:, :size])
        count = sum(len(each.ids) for each in texts)
        return self._finite(_normalized(vectors) if normalizes else vectors), count

    def _scores(self, body: Body, inputs: Sequence[Input]) -> Any:
        is_raw = body.flag("raw_scores", False)
        options = Options(self._settings.default_prompt, *self._truncation(body))
        logits = self._finite(self._model.pooled(self._encode(inputs, options)))
        if is_raw:
            return logits
        scores = torch.from_numpy(logits)
        return (scores.sigmoid() if logits.shape[1] == 1 else scores.softmax(1)).numpy()

    def _encode(self, inputs: Sequence[Input], options: Options) -> list[Tokens]:
        self._check_count(inputs, "inputs")
        return [self._tokenizer.encode(item, options) for item in inputs]

    def _options(self, body: Body) -> Options:
        return Options(self._prompt(body), *self._truncation(body))

    def _truncation(self, body: Body) -> tuple[bool, bool]:
        keeps_end = body.choice("truncation_direction", _DIRECTIONS).lower() == "left"
        return body.flag("truncate", self._settings.truncates), keeps_end

    def _prompt(self, body: Body) -> str | None:
        name, prompts = body.text("prompt_name", True), self._settings.prompts
        if name is not None and name not in prompts:
            message = f"The model has no prompt {name[:200]!r}. Available prompts: {list(prompts)}"
            raise errors.invalid(self._release, message)
        return self._settings.default_prompt if name is None else prompts[name]

    def _check_count(self, items: Sequence[Any], name: str) -> None:
        release, most = self._release, self._settings.max_inputs
        if not items:
            error_type = "Empty" if release.since(1, 5, 1) else "Validation"
            raise errors.Refusal(release, error_type, f"`{name}` cannot be empty")
        if len(items) > most:
            message = f"batch size {len(items)} > maximum allowed batch size {most}"
            raise errors.Refusal(release, "Validation", message)

    @property
    def _is_splade(self) -> bool:
        return self._settings.pooling == "splade"

    def _require_embedder(self) -> None:
        self._require(self._settings.kind == "embedding", "Model is not an embedding model")

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise errors.backend(self._release, otherwise)

    def _finite(self, values: Any) -> Any:
        self._require(numpy.isfinite(values).all(), "the model's answer holds NaN or infinity")
        return values


def _normalized(vectors: Any) -> Any:
    return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)


def _best_first(scores: Any) -> list[int]:
    """Rank scores from highest to lowest. As in TEI, the later of two equal scores comes first."""
    return scores.argsort(kind="stable")[::-1].tolist()


def _json(value: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY), media.JSON, status)
