"""Sentence embeddings as such scripts are usually written: one request at a time."""

import torch
from transformers import AutoModel, AutoTokenizer


def model_fn(model_dir):
    return AutoModel.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(data, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    encoded = tokenizer(data["inputs"], padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        hidden = model(**encoded)[0]
    mask = encoded["attention_mask"].unsqueeze(-1)
    pooled = (hidden * mask).sum(1) / mask.sum(1)
    return {"vectors": torch.nn.functional.normalize(pooled).tolist()}
