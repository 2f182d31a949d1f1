"""The `args` of the ingress."""

from typing import Annotated

from pydantic import Field

from .model import Replicas
from .settings import Settings


class IngressArgs(Settings):
    replicas: Replicas = 1
    allow_sources: list[Annotated[str, Field(min_length=1)]] = []
