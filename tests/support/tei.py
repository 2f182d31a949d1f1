"""Small models as TEI takes them, and what transformers makes of them."""

import json

from . import tiny, write

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 24
PROMPTS = {"query": "query: ", "passage": "passage: "}


def image(version="1.8.2", device="cpu"):
    repository = "tei-cpu" if device == "cpu" else "tei"
    return f"683313688378.dkr.ecr.us-east-1.amazonaws.com/{repository}:2.0.1-tei{version}-{device}-py310-ubuntu22.04"


def embedder(folder, model_type="bert", pooling="mean_tokens", **config):
    """In the layout of sentence-transformers 2 to 5.3, which is the one that TEI reads."""
    modes = ("cls_token", "mean_tokens", "max_tokens", "lasttoken")
    files = {
        "1_Pooling/config.json": {"word_embedding_dimension": 32} | {f"pooling_mode_{m}": m == pooling for m in modes},
        "sentence_bert_config.json": {"max_seq_length": MAX_TOKENS, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": PROMPTS},
        "modules.json": modules("Transformer", "Pooling"),
    }  # fmt: skip
    tiny.encoder(folder, model_type, "AutoModel", **config)
    return write(folder, {name: json.dumps(content) for name, content in files.items()})


def modules(*kinds):
    return [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]  # fmt: skip


def add_dense(folder, *sizes):
    import torch
    from safetensors.torch import save

    torch.manual_seed(0)
    for number, (before, after) in enumerate(zip((32, *sizes), sizes, strict=False), 2):
        activation = "activation.Tanh" if number == 2 else "linear.Identity"
        config = {"in_features": before, "out_features": after, "bias": number == 2}
        layer = torch.nn.Linear(*config.values())
        config["activation_function"] = f"torch.nn.modules.{activation}"
        weights = save({f"linear.{name}": each for name, each in layer.state_dict().items()})
        files = {"config.json": json.dumps(config), "model.safetensors": weights}
        write(folder / f"{number}_Dense", files)
    listed = modules("Transformer", "Pooling", *["Dense"] * len(sizes))
    return write(folder, {"modules.json": json.dumps(listed)})


def scorer(folder, labels, model_type="bert"):
    """A reranker if it has one label, and otherwise a classifier."""
    names = dict(enumerate(labels))
    head = "AutoModelForSequenceClassification"
    return tiny.encoder(folder, model_type, head, id2label=names, max_position_embeddings=32)


def vectors(folder, texts, **options):
    """The answer of sentence-transformers, one text at a time."""
    from sentence_transformers import SentenceTransformer

    options = {"normalize_embeddings": True, "batch_size": 1, **options}
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options).tolist()


def outputs(folder, head, rows, **options):
    """The first output of transformers' model, for each text or pair by itself."""
    import torch
    import transformers

    model = getattr(transformers, head).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options["return_token_type_ids"] = model.config.model_type == "bert"
    with torch.no_grad():
        return [model(**tokenizer(*row, return_tensors="pt", **options))[0][0] for row in rows]
