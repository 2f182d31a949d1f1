"""Derives TEI's settings from a model's files and variables, in both the server and the worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ....configs import Address, ConfigError, LoadError
from ....configs.errors import suggest
from ...planning.archive import Archive
from ...runtimes import sentence_models
from ...runtimes.sentence_models import read
from ...worker.repairs.for_transformers import unread_settings
from ..container import hub
from ..container.entry import MODEL_DIR
from ..container.variables import whole_number
from .release import Release

# The values of POOLING, and the names that sentence-transformers has for them.
POOLINGS = {"cls": "cls", "mean": "mean", "last-token": "lasttoken", "splade": "splade"}

_RUN_TEI = "To run TEI itself, install it on the nodes and start it with `command`."
_ONNX = ("model.onnx", "onnx/model.onnx")
_LENGTH_FILES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ACTIVATIONS = ("torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity", None)


@dataclass(frozen=True)
class Settings:
    release: Release
    model_id: str
    served_name: str
    config: Mapping[str, Any]
    kind: str  # embedding, reranker or classifier
    labels: tuple[str, ...]
    pooling: str | None  # a value of POOLING, for an embedding model
    dense: tuple[str, ...]  # the folders of the Dense modules that follow the pooling
    max_tokens: int
    max_inputs: int
    truncates: bool
    prompts: Mapping[str, str]
    default_prompt: str | None
    route: str  # the route that /invocations maps to


def of(archive: Archive, folder: Path) -> Settings:
    release = Release(archive.image_version)
    env = release.reads(archive.env)
    config = _config(folder, release)
    pooling = _pooling(folder, config, env.get("POOLING"))
    labels = () if pooling else _labels(config)
    kind = "embedding" if pooling else "classifier" if len(labels) > 1 else "reranker"
    route = {"embedding": "/embed", "classifier": "/predict", "reranker": "/rerank"}[kind]
    if pooling and env.get("TASK") == "sentence-similarity":
        route = "/similarity"
    elif pooling == "splade":
        route = "/embed_sparse"
    prompts = read(folder, "config_sentence_transformers.json").get("prompts") or {}
    repository = archive.from_hub and Address(archive.options.source).repository
    model_id = env.get("HF_MODEL_ID") or repository or MODEL_DIR
    return Settings(
        release=release,
        model_id=model_id,
        served_name=env.get("SERVED_MODEL_NAME") or model_id,
        config=config,
        kind=kind,
        labels=labels,
        pooling=pooling,
        dense=_dense(archive, folder, release, env.get("DENSE_PATH")) if pooling else (),
        max_tokens=min(_max_tokens(folder, config), positive(env, "MAX_BATCH_TOKENS", 16384)),
        max_inputs=positive(env, "MAX_CLIENT_BATCH_SIZE", 32),
        truncates=_truncates(env, release),
        prompts=prompts,
        default_prompt=_default_prompt(env, prompts),
        route=route,
    )


def positive(env: Mapping[str, str], name: str, default: int) -> int:
    if not (number := whole_number(env, name, default)):
        raise ConfigError(f"args.env.{name} must be at least 1.")
    return number


def weights(module: Path) -> Path | None:
    paths = (module / name for name in ("model.safetensors", "pytorch_model.bin"))
    return next(filter(Path.is_file, paths), None)


def _config(folder: Path, release: Release) -> dict[str, Any]:
    config = read(folder, "config.json")
    if not (config.get("model_type") and config.get("architectures")):
        raise LoadError(
            "TEI needs a config.json with `model_type` and `architectures`. Point `source` or "
            "HF_MODEL_ID at a folder that save_pretrained wrote."
        )
    if not (folder / "tokenizer.json").is_file():
        raise LoadError("TEI needs tokenizer.json. Save the model's fast tokenizer beside it.")
    if not any(any(folder.glob(name)) for name in ("model*.safetensors", "pytorch_model*.bin")):
        raise LoadError(
            "The model has no model.safetensors or pytorch_model.bin, and rehost does not run the "
            f"ONNX files that TEI can. Serve the model that was exported. {_RUN_TEI}"
        )
    if reason := _unlike_transformers(config, release):
        raise LoadError(
            f"This {config['model_type']} model {reason}, so transformers would not give TEI's "
            f"answers. {_RUN_TEI}"
        )
    return config


def _unlike_transformers(config: Mapping[str, Any], release: Release) -> str | None:
    """Return why transformers would compute this model differently from TEI's own code, if so."""
    kind = config["model_type"]
    if any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
        return "has code of its own, which `auto_map` names"
    if config.get("is_encoder_decoder") or config.get("is_decoder"):
        return "is set up as a decoder, or has one"
    if unread_settings(config) or config.get("position_embedding_type") == "alibi":
        return "has pruned heads, or positions that are not absolute"
    is_bidirectional = config.get("use_bidirectional_attention") or config.get("is_causal") is False
    if kind == "qwen2" and not (release.version and release.since(1, 9)):
        return "attends in both directions in TEI before 1.9, and `image` names no later one"
    if is_bidirectional and kind != "gemma3_text":
        return "attends in both directions"
    return None


def _pooling(folder: Path, config: Mapping[str, Any], chosen: str | None) -> str | None:
    """Return the pooling, or None for a classifier or reranker, which has a head instead."""
    if chosen is not None and chosen not in POOLINGS:
        raise ConfigError(f"args.env.POOLING: {chosen!r} is unknown. {suggest(chosen, POOLINGS)}")
    for name in config["architectures"]:
        if chosen == "splade" and name.endswith("MaskedLM"):
            return chosen
        if name.endswith("ForSequenceClassification"):
            return None
        if name.endswith("Classification"):
            raise LoadError(
                f"TEI would give a {name}'s scores for the first token alone. Remove `image`, and "
                "set `contract: huggingface`, which scores every token."
            )
    if chosen == "splade":
        raise ConfigError("args.env.POOLING: splade needs a ForMaskedLM model. Choose another.")
    if chosen:
        return chosen
    if (folder / "1_Pooling/config.json").is_file():
        stated = sentence_models.poolings(folder, "1_Pooling")
        chosen = next((name for name, theirs in POOLINGS.items() if theirs in stated), None)
    elif "bert" in config["model_type"].lower():
        chosen = "cls"
    if not chosen:
        raise LoadError(
            "The model has no 1_Pooling/config.json with a pooling that TEI has. Set POOLING in "
            "`env` to cls, mean or last-token."
        )
    return chosen


def _labels(config: Mapping[str, Any]) -> tuple[str, ...]:
    # transformers omits id2label when a model has the default two labels.
    named = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    if named.keys() != set(map(str, range(len(named)))):
        raise LoadError("The keys of `id2label` in config.json must count from 0.")
    return tuple(str(named[str(number)]) for number in range(len(named)))


def _dense(archive: Archive, folder: Path, release: Release, named: str | None) -> tuple[str, ...]:
    """The Dense modules that this release applied. An empty DENSE_PATH leaves them out."""
    modules = sentence_models.modules(folder)
    listed = [path for kind, path in modules if kind == "Dense"]
    name = archive.env.get("HF_MODEL_ID", "")
    from_hub = archive.from_hub or (hub.is_repository(archive, name) and not Address(name).is_s3)
    # TEI ignores modules.json altogether if it lists any other kind of module.
    is_read = {kind for kind, _ in modules} <= {"Transformer", "Pooling", "Dense", "Normalize"}
    if named == "" or not release.since(1, 8):
        return ()
    if not release.since(1, 8, 1):
        paths = [named or "2_Dense"]
    elif is_read and (from_hub or release.since(1, 8, 3)):
        paths = [named] if named and len(listed) == 1 else listed
    else:
        paths = []
    if any(PurePosixPath(p).is_absolute() or ".." in PurePosixPath(p).parts for p in paths):
        raise LoadError("DENSE_PATH and modules.json must name folders inside the model.")
    if named in paths and not weights(folder / str(named)):
        raise ConfigError("args.env.DENSE_PATH names no folder with weights. Correct it.")
    paths = [path for path in paths if weights(folder / path)]
    # rehost fetches no ONNX file from the Hub, so it cannot tell whether a repository has one.
    may_have_onnx = from_hub or any((folder / file).is_file() for file in _ONNX)
    is_on_cpu = "-cpu" in (archive.options.image or "")
    if paths and not named and (not release.version or (is_on_cpu and may_have_onnx)):
        raise LoadError(
            f"Whether TEI applied the Dense module {paths[0]} depends on its release and, on a "
            "CPU, on whether it ran an ONNX export. Compare with the endpoint's vectors, and set "
            f'DENSE_PATH in `env` to {paths[0]} to apply it, or to "" to leave it out.'
        )
    for path in paths:
        if read(folder, f"{path}/config.json").get("activation_function") not in _ACTIVATIONS:
            raise LoadError(
                f'{path} has an activation that TEI lacks. Set DENSE_PATH to "" to leave it out.'
            )
    return tuple(paths)


def _max_tokens(folder: Path, config: Mapping[str, Any]) -> int:
    stated = (read(folder, f"sentence_{name}_config.json") for name in _LENGTH_FILES)
    limit = next(filter(None, stated), {}).get("max_seq_length")
    if limit is None:
        # RoBERTa's position ids start after its padding token's id.
        is_roberta = config["model_type"] in ("roberta", "xlm-roberta", "camembert")
        skipped = (config.get("pad_token_id") or 0) + 1 if is_roberta else 0
        limit = (config.get("max_position_embeddings") or 0) - skipped
    if not (isinstance(limit, int) and limit > 0):
        raise LoadError(
            "The model's files do not say how many tokens it takes. Give `max_seq_length` in "
            "sentence_bert_config.json."
        )
    return limit


def _truncates(env: Mapping[str, str], release: Release) -> bool:
    usual = "true" if release.version and release.since(1, 9) else "false"
    if (value := env.get("AUTO_TRUNCATE", usual).lower()) not in ("true", "false"):
        raise ConfigError("args.env.AUTO_TRUNCATE must be true or false.")
    return value == "true"


def _default_prompt(env: Mapping[str, str], prompts: Mapping[str, str]) -> str | None:
    if (name := env.get("DEFAULT_PROMPT_NAME")) is None:
        return env.get("DEFAULT_PROMPT")
    if "DEFAULT_PROMPT" in env:
        raise ConfigError("args.env: set DEFAULT_PROMPT or DEFAULT_PROMPT_NAME, not both.")
    if name not in prompts:
        raise ConfigError(
            f"args.env.DEFAULT_PROMPT_NAME: config_sentence_transformers.json has no prompt "
            f"{name!r}. Name one of {list(prompts)}, or give the text as DEFAULT_PROMPT."
        )
    return prompts[name]
