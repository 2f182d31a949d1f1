"""The commands and their options. Each imports its work late, so that `--help` is instant."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_URL = "http://127.0.0.1:8000"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            from ..configs import LoadError
            from .output import Unable

            if isinstance(error, LoadError):
                raise Unable(str(error)) from None
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rehost")
def main() -> None:
    """Runs SageMaker, TorchServe, Multi Model Server and Cortex models unchanged on Ray Serve.

    Check the archives, serve them, then replay recorded requests to prove that nothing changed.
    """


def _takes_sources(command: Callable[..., None]) -> Callable[..., None]:
    """SOURCE, and the options that supply what an archive does not hold."""
    command = click.option(
        "--script", metavar="ADDRESS", help="Code kept outside the archives: a path or S3 address."
    )(command)
    command = click.option(
        "--env",
        metavar="NAME[=VALUE]",
        multiple=True,
        help="A variable that the endpoint had. Give a secret's NAME alone: it is read from the "
        "environment and never written down.",
    )(command)
    return click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)(command)


_as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


@main.command()
@_takes_sources
@click.option("--load", is_flag=True, help="Also load each in its own process. This runs its code.")
@click.option(
    "--write",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a Serve config for all that pass.",
)
@click.option("--force", is_flag=True, help="Let --write replace a file.")
@_as_json
def check(**options: Any) -> None:
    """Report what each model needs, without running its code.

    A SOURCE is an archive, a project folder, an s3:// or hf:// address, or a folder or S3 prefix
    that holds many. The exit status is 1 if any model fails.
    """
    from .check import run

    sys.exit(run(**options))


@main.command()
@_takes_sources
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1, or the config's]")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8000, or the config's]")
def serve(**options: Any) -> None:
    """Serve models, or a Serve config, on a Ray cluster of their own.

    SOURCE is as for `check`. On SIGTERM or Ctrl-C the requests in flight finish first; a second
    signal stops at once. The exit status is 1 if every model fails to load.
    """
    from .serve import run

    sys.exit(run(**options))


@main.command()
@click.argument("capture")
@click.option("--url", required=True, help=f"The model, such as {_URL}/models/NAME/invoke.")
@click.option("--against", metavar="URL", help="Compare with this server, not with the recording.")
@click.option("--concurrency", type=click.IntRange(1, 1024), default=16, show_default=True)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=1e-4,
    show_default=True,
    help="How far numbers may differ. Above 100, it grows with the number.",
)
@click.option("--ignore", metavar="PATH", multiple=True, help="Leave out a value, such as $.time.")
@click.option("--limit", type=click.IntRange(1), help="Send only the first so many requests.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=120, show_default=True)
@_as_json
def replay(**options: Any) -> None:
    """Send recorded requests and compare the answers.

    CAPTURE is a SageMaker Data Capture file or a JSON Lines file, or a folder or S3 prefix of
    them. The exit status is 0 if all answers are the same, 1 if some differ, and 3 if they differ
    only where the model is random. REHOST_API_KEY is sent to --url.
    """
    from .replay import run

    sys.exit(run(**options))


@main.command()
@click.option("--url", default=_URL, show_default=True, help="The ingress.")
@_as_json
def status(**options: Any) -> None:
    """Show each model's state, replicas, device, batching and last error.

    The exit status is 1 if a model has failed. REHOST_API_KEY is sent if it is set.
    """
    from .status import run

    sys.exit(run(**options))
