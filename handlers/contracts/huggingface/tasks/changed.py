"""Pipelines that transformers 5 kept, with the parameters and defaults that it changed."""

from functools import partial
from typing import Any

from transformers.pipelines.automatic_speech_recognition import AutomaticSpeechRecognitionPipeline
from transformers.pipelines.text_classification import TextClassificationPipeline
from transformers.pipelines.text_generation import ReturnType, TextGenerationPipeline
from transformers.pipelines.token_classification import TokenClassificationPipeline

from .generation import task_settings


class TextClassification(TextClassificationPipeline):
    def _sanitize_parameters(self, return_all_scores: bool | None = None, **parameters: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        before, during, after = super()._sanitize_parameters(**parameters)
        if return_all_scores is not None and "top_k" not in after:
            after["top_k"] = None if return_all_scores else 1  # Unsorted, as it was.
        return before, during, after


class TokenClassification(TokenClassificationPipeline):
    def _sanitize_parameters(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        grouped_entities: bool | None = None,
        ignore_subwords: bool | None = None,
        **parameters: Any,
    ) -> Any:
        if grouped_entities is not None or ignore_subwords is not None:
            grouped = "first" if ignore_subwords else "simple"
            parameters["aggregation_strategy"] = grouped if grouped_entities else "none"
        return super()._sanitize_parameters(**parameters)


class TextGeneration(TextGenerationPipeline):
    _default_generation_config = None  # pyright: ignore[reportAssignmentType]

    def _forward(self, model_inputs: Any, **parameters: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        settings = task_settings(self.model, self.task) | self._generate_kwargs
        settings.pop("prefix", None)
        if "max_new_tokens" in parameters:
            settings.pop("max_length", None)
        return super()._forward(model_inputs, **settings | parameters)

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Version 5 decodes the new tokens alone, which loses the space before the first."""
        cleans = options.setdefault("clean_up_tokenization_spaces", True)
        records = super().postprocess(model_outputs, **options)
        prompt, ids = model_outputs["prompt_text"], model_outputs["input_ids"]
        kind = options.get("return_type", ReturnType.FULL_TEXT)
        if isinstance(prompt, str) and ids is not None and kind != ReturnType.TENSORS:
            tokenizer: Any = self.tokenizer
            skips = options.get("skip_special_tokens") is not False
            decode = partial(
                tokenizer.decode, skip_special_tokens=skips, clean_up_tokenization_spaces=cleans
            )
            start, kept = len(decode(ids[0])), prompt if kind == ReturnType.FULL_TEXT else ""
            for record, made in zip(records, model_outputs["generated_sequence"][0], strict=True):
                record["generated_text"] = kept + decode(made)[start:]
        return records


class SpeechRecognition(AutomaticSpeechRecognitionPipeline):
    _default_generation_config = None  # pyright: ignore[reportAssignmentType]

    def _forward(self, model_inputs: Any, return_timestamps: Any = False, **parameters: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.type == "seq2seq_whisper" and not return_timestamps:
            # Whisper needs timestamps for audio over 30 s. They are left out of the answer.
            extractor: Any = self.feature_extractor
            return_timestamps = model_inputs["input_features"].shape[-1] > extractor.nb_max_frames
        return super()._forward(model_inputs, return_timestamps, **parameters)


BY_TASK: dict[str, Any] = {
    "text-classification": TextClassification,
    "sentiment-analysis": TextClassification,
    "token-classification": TokenClassification,
    "ner": TokenClassification,
}
# Early releases of version 5, used only if pinned, lack this method and keep their own defaults.
if hasattr(TextGenerationPipeline, "_prepare_generate_kwargs"):
    BY_TASK["text-generation"] = TextGeneration
    BY_TASK["automatic-speech-recognition"] = SpeechRecognition
