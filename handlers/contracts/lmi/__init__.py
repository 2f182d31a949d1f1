"""DJL Serving and its LMI images: serving.properties, the built-in handlers, and `handle`."""

from ...worker import imports


def prepare_imports() -> None:
    imports.stand_in("djl_python", f"{__package__}.toolkit")
