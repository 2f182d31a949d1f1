"""Fast paths for text generation."""

CONTINUOUS_ARCHITECTURES = (
    "cohere", "gemma", "gemma3_text", "gpt2", "gpt_bigcode", "granite", "llama", "mistral",
    "mixtral", "olmo", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
    "starcoder2",
)  # fmt: skip
ENCODER_DECODER_ARCHITECTURES = ("bart", "t5")
