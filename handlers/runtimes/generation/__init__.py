"""The text generation engine that all generating contracts share. The server may import this."""

from .engine import Engine, GenerationRequest, Token, text_of
from .handler import GenerationHandler, streamed
from .settings import EngineSettings

__all__ = [
    "Engine",
    "EngineSettings",
    "GenerationHandler",
    "GenerationRequest",
    "Token",
    "streamed",
    "text_of",
]
