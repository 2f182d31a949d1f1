"""Summarization, translation, text2text and image captions, which transformers 5 removed."""

from typing import Any

from transformers.pipelines.base import Pipeline

_RESULT_NAMES = {"summarization": "summary", "translation": "translation"}


def task_settings(model: Any, task: str) -> dict[str, Any]:
    """The model's own generation settings for a task. They beat its general ones."""
    by_task = getattr(model.config, "task_specific_params", None) or {}
    if task == "translation" and task not in by_task:
        task = next((name for name in by_task if name.startswith("translation")), task)
    return dict(by_task.get(task) or {})


class _Generating(Pipeline):
    model: Any
    tokenizer: Any

    def _forward(self, input_tensors: Any, **parameters: Any) -> Any:
        settings = task_settings(self.model, self.task)
        settings.pop("prefix", None)
        if "max_new_tokens" in parameters:
            settings.pop("max_length", None)
        return self.model.generate(**input_tensors, **settings | parameters)


class TextToText(_Generating):
    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = False

    def __call__(self, inputs: Any, *rest: Any, **parameters: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        texts = inputs if isinstance(inputs, list) else [inputs]
        if not all(isinstance(each, str) for each in texts):
            raise ValueError("the input must be a text or a list of texts")
        # Each text on its own: padding could change what is generated.
        results: Any = super().__call__(inputs, *rest, **parameters | {"batch_size": 1})
        if isinstance(inputs, list) and all(len(result) == 1 for result in results):
            return [result[0] for result in results]
        return results

    def _sanitize_parameters(self, **parameters: Any) -> Any:
        before = _take(parameters, "truncation", "src_lang", "tgt_lang")
        after = _take(parameters, "clean_up_tokenization_spaces", "return_tensors")
        parameters.pop("return_text", None)
        if stop := parameters.pop("stop_sequence", None):
            parameters["eos_token_id"] = self.tokenizer.encode(stop, add_special_tokens=False)[0]
        return before, parameters, after

    def preprocess(self, input_: Any, **options: Any) -> Any:
        general = getattr(self.model.config, "prefix", None)
        text = (task_settings(self.model, self.task).get("prefix", general) or "") + input_
        words = self.task.split("_")
        source, target = (words[1], words[3]) if len(words) == 4 else (None, None)
        source, target = options.get("src_lang", source), options.get("tgt_lang", target)
        arguments = {"return_tensors": "pt", "truncation": options.get("truncation", False)}
        if words[0] == "translation" and hasattr(self.tokenizer, "_build_translation_inputs"):
            return self.tokenizer._build_translation_inputs(
                text, src_lang=source, tgt_lang=target, **arguments
            )
        return self.tokenizer(text, return_token_type_ids=False, **arguments)

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        name = _RESULT_NAMES.get(self.task.partition("_")[0], "generated")
        if options.get("return_tensors"):
            return [{f"{name}_token_ids": ids} for ids in model_outputs]
        texts = self.tokenizer.batch_decode(
            model_outputs,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=options.get("clean_up_tokenization_spaces", False),
        )
        return [{f"{name}_text": text} for text in texts]


class ImageToText(_Generating):
    _load_tokenizer = _load_image_processor = True
    _load_processor = _load_feature_extractor = False
    image_processor: Any

    def _sanitize_parameters(self, **parameters: Any) -> Any:
        before = _take(parameters, "timeout")
        if parameters.pop("prompt", None):
            raise ValueError("`prompt` is not supported; use the task image-text-to-text")
        return before, {**(parameters.pop("generate_kwargs", None) or {}), **parameters}, {}

    def preprocess(self, input_: Any, **options: Any) -> Any:
        from transformers.image_utils import load_image

        inputs = self.image_processor(images=load_image(input_, **options), return_tensors="pt")
        return inputs.to(self.model.dtype)

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        texts = self.tokenizer.batch_decode(model_outputs, skip_special_tokens=True)
        return [{"generated_text": text} for text in texts]


def _take(parameters: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: parameters.pop(name) for name in names if name in parameters}
