"""Hugging Face's Text Embeddings Inference: embeddings, reranking and classification."""
