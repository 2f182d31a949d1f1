"""Stand-ins for the Hugging Face toolkit, which cannot be installed beside numpy 2."""

from typing import Any

from ..sagemaker.toolkit import CONTENT_TYPES
from . import payloads
from .defaults import build_pipeline


def _decode(content: Any, content_type: str = "application/json") -> Any:
    return payloads.decode(content, content_type)


def _encode(content: Any, content_type: str = "application/json") -> str | bytes:
    return payloads.encode(content, content_type)


def _get_pipeline(task: str, device: int, model_dir: Any, trust_remote_code: bool = False) -> Any:
    device_name = f"cuda:{device}" if device >= 0 else "cpu"
    return build_pipeline(task, str(model_dir), device_name, trust_remote_code)


_TYPES = {
    **CONTENT_TYPES,
    **{
        kind.removeprefix("image/").upper().replace("-", "_"): kind
        for kind in payloads.IMAGE_FORMATS
    },
    "FLAC": "audio/x-flac",
    "MP3": "audio/mpeg",
    "WAV": "audio/wave",
    "OGG": "audio/ogg",
    "X_AUDIO": "audio/x-audio",
}
_CONTENT = {
    "content_types": _TYPES,
    "decoder_encoder": {
        "decode": _decode,
        "encode": _encode,
        "decode_json": _decode,
        "encode_json": payloads.write_json,
    },
    "transformers_utils": {"get_pipeline": _get_pipeline},
}
MODULES = {
    f"sagemaker_huggingface_inference_toolkit.{name}": each for name, each in _CONTENT.items()
}
