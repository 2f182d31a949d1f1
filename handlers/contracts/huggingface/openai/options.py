from ....runtimes.openai.options import Options, token_lists  # noqa: F401
