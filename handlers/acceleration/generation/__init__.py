"""Fast paths for text generation."""

CONTINUOUS_ARCHITECTURES = (
    "cohere", "gemma", "gemma3_text", "gpt2", "gpt_bigcode", "granite", "llama", "mistral",
    "mixtral", "olmo", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
    "starcoder2",
)  # fmt: skip
ENCODER_DECODER_ARCHITECTURES = ("bart", "t5")
# On transformers 4. None of these picks experts, a choice that rounding could change.
SHARED_PRODUCT_ARCHITECTURES = (
    "bloom", "gpt2", "gpt_neo", "gpt_neox", "gptj", "llama", "mistral", "opt", "qwen2",
)  # fmt: skip
