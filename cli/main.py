"""The commands and their options. Each imports its code lazily, so that `--help` is instant."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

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
    Release later versions with `deploy`.
    """


def _off_the_command_line(context: click.Context, _option: Any, env: tuple[str, ...]) -> Any:
    """Hide `--env` values from the process title, which any user can read and which Ray logs."""
    if any("=" in each for each in env):
        from setproctitle import setproctitle

        setproctitle(f"rehost {context.info_name}")
    return env


def _model_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that supply what an archive does not hold."""
    for name, metavar, text in (
        ("--app", "MODULE:NAME", "The Flask or FastAPI application of your own container."),
        ("--python", "VERSION", "The models' Python, or an interpreter's path."),
        ("--libraries", "[auto|image|server]", "Whose library versions to use.  [default: auto]"),
        ("--image", "URI", "The endpoint's image, or its REPOSITORY:TAG. It is never pulled."),
    ):
        command = click.option(name, metavar=metavar, help=text)(command)
    command = click.option(
        "--cortex-release",
        "cortex",
        metavar="VERSION",
        callback=lambda _context, _option, release: release and {"release": release},
        help="The Cortex release that a project ran on.",
    )(command)
    command = click.option(
        "--multi-model", is_flag=True, help="Each SOURCE holds archives that TargetModel picks."
    )(command)
    command = click.option(
        "--script", metavar="ADDRESS", help="Code kept outside the archives: a path or S3 address."
    )(command)
    return click.option(
        "--env",
        metavar="NAME[=VALUE]",
        multiple=True,
        callback=_off_the_command_line,
        help="A variable that the endpoint had. With NAME alone, it is read from the environment "
        "and never written down.",
    )(command)


def _takes_sources(command: Callable[..., None]) -> Callable[..., None]:
    sources = click.argument("sources", metavar="[SOURCE]...", nargs=-1)
    return sources(_model_options(command))


_as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def _checks_and_writes(command: Callable[..., None]) -> Callable[..., None]:
    path = click.Path(dir_okay=False, path_type=Path)
    for option in (
        _as_json,
        click.option("--force", is_flag=True, help="Let --write replace a file."),
        click.option("--write", type=path, help="Write a Serve config of what can be served."),
        click.option(
            "--load",
            is_flag=True,
            help="Also install its packages and load each model. This runs its code.",
        ),
    ):
        command = option(command)
    return command


@main.command("import")
@click.argument("names", metavar="[ENDPOINT]...", nargs=-1)
@click.option("--region", help="[default: as for the AWS command line]")
@click.option("--profile", help="A profile of the AWS command line.")
@click.option(
    "--libraries", type=click.Choice(["server"]), help="Use the server's, and not each image's."
)
@_checks_and_writes
def import_(**options: Any) -> None:
    """Turn a SageMaker account's endpoints into a Serve config, and check each.

    It only reads. Every endpoint keeps its name. In place of endpoints, give a TorchServe model
    store, its config.properties, or both. The exit status is 1 unless all are ready.
    """
    from .importing.command import run

    sys.exit(run(**options))


@main.command()
@_takes_sources
@_checks_and_writes
def check(**options: Any) -> None:
    """Report what each model needs, without running its code.

    A SOURCE is an archive, a project folder, an s3:// or hf:// address, or a folder or S3 prefix
    that holds many, or else one Serve config. An endpoint that had no archive needs only
    --env HF_MODEL_ID=NAME. The exit status is 1 if any model fails.
    """
    from .check.command import run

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
    from .serve.command import run

    sys.exit(run(**options))


def _one_of(*values: str) -> click.Choice[str]:
    return click.Choice(values, case_sensitive=False)


@main.command()
@_takes_sources
@click.option("--model", metavar="NAME", help="Which model or pipeline, if SOURCE has several.")
@click.option("--input", metavar="PLACE", help="A file, a folder or an S3 prefix.")
@click.option("--output", metavar="PLACE", help="A folder or an S3 prefix.")
@click.option(
    "--job",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A CreateTransformJob request, as JSON. Other options come first.",
)
@click.option("--data-type", type=_one_of("S3Prefix", "ManifestFile"), help="What --input is.")
@click.option("--content-type")
@click.option("--accept")
@click.option("--split-type", type=_one_of("None", "Line", "RecordIO", "TFRecord"))
@click.option("--batch-strategy", type=_one_of("MultiRecord", "SingleRecord"))
@click.option("--max-payload-mb", type=click.FloatRange(0), help="[default: 6]")
@click.option("--assemble-with", type=_one_of("None", "Line"))
@click.option("--compression-type", type=_one_of("None", "Gzip"))
@click.option("--input-filter", metavar="JSONPATH")
@click.option("--join-source", type=_one_of("None", "Input"))
@click.option("--output-filter", metavar="JSONPATH")
@click.option("--timeout", type=float, help="Seconds for one request.  [default: 600]")
@click.option("--max-retries", type=int, help="For a request that gets a 5xx.  [default: 3]")
@click.option("--workers", type=click.IntRange(1), help="[default: one a core, or one a GPU]")
@click.option("--address", help="A running Ray cluster, as for ray.init.  [default: this machine]")
@click.option("--force", is_flag=True, help="Redo the files that are done.")
@click.option("--verbose", is_flag=True, help="Show the models' logs.")
def transform(**options: Any) -> None:
    """Score files with a model, as SageMaker's batch transform does.

    SOURCE is as for `check`. Each input file gives NAME.out. A rerun skips the files that are done.
    The exit status is 1 if any file failed.
    """
    from .transform import run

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
    help="How far numbers may differ. Below 0.1 and above 100, it is in proportion to them.",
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


_ingress = click.option("--url", default=_URL, show_default=True, help="The ingress.")
_name = click.argument("name")
_kind = click.option(
    "--endpoint", "kind", flag_value="endpoint", help="The endpoint, if a model has NAME too."
)
_PERCENT = click.FloatRange(0, 100)


@main.command()
@click.argument("target", metavar="(NAME SOURCE | FILE)", nargs=-1, required=True)
@click.option("--canary", type=_PERCENT, metavar="PERCENT", help="Give it only this share.")
@click.option("--no-auto-rollback", is_flag=True, help="Keep a canary however often it fails.")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("--prune", is_flag=True, help="Also remove every name that FILE lacks.")
@_model_options
@click.option("--api", metavar="NAME", help="Which of a Cortex project's APIs.  [default: NAME]")
@_ingress
@_as_json
def deploy(**options: Any) -> None:
    """Release one model or Cortex API as NAME, or the models and endpoints of a Serve config.

    What serves now goes on until the new revision has loaded. With NAME, settings that are not
    given stay as they were. The exit status is 1 if a revision fails.
    """
    from .releases.deploy import run

    sys.exit(run(**options))


@main.command()
@_name
@click.option("--percent", type=_PERCENT, metavar="PERCENT", help="Only change the canary's share.")
@_kind
@_ingress
@_as_json
def promote(**options: Any) -> None:
    """Give a canary all of the requests.

    The exit status is 1 if that fails, and the canary then keeps its share.
    """
    from .releases import changing

    sys.exit(changing.promote(**options))


@main.command()
@_name
@click.option("--to", type=click.IntRange(1), metavar="N", help="A revision in `rehost history`.")
@_kind
@_ingress
@_as_json
def rollback(**options: Any) -> None:
    """Take back a canary or a release under way, or else return to the previous revision.

    The exit status is 1 if the earlier revision fails to load.
    """
    from .releases import changing

    sys.exit(changing.rollback(**options))


@main.command()
@_name
@_kind
@_ingress
@_as_json
def history(**options: Any) -> None:
    """List a name's last revisions, with their time, key and outcome."""
    from .releases.history import run

    run(**options)


@main.command()
@_name
@_kind
@_ingress
@_as_json
def remove(**options: Any) -> None:
    """Take a model or an endpoint away, once its requests have finished."""
    from .releases import changing

    sys.exit(changing.remove(**options))


def _refuse_dashboard(context: click.Context, _option: Any, address: str | None) -> None:
    """Refuse a Ray dashboard address, or a script meant for another machine would act here."""
    host = re.sub(r"^\w+://|(:\d+)?/*$", "", os.environ.get("RAY_DASHBOARD_ADDRESS", ""))
    has_url = context.get_parameter_source("url") is not ParameterSource.DEFAULT
    if address is not None or not (has_url or host in ("", "localhost", "127.0.0.1", "[::1]")):
        raise click.UsageError(
            f"`rehost {context.info_name}` speaks to the ingress, and takes neither --address nor "
            f"RAY_DASHBOARD_ADDRESS. Give the ingress as --url, such as {_URL}, and set "
            "REHOST_API_KEY if the server has one."
        )


_no_dashboard = click.option(
    "--address", hidden=True, expose_value=False, callback=_refuse_dashboard
)


@main.command()
@_name
@_ingress
@_no_dashboard
@_as_json
def reload(**options: Any) -> None:
    """Release what a model's source holds now, with the same settings.

    What serves now goes on until the new revision has loaded. The exit status is 1 if it fails.
    """
    from .releases import changing

    sys.exit(changing.reload(**options))


@main.command()
@_ingress
@click.option("--watch", is_flag=True, help="Show it anew every two seconds, until Ctrl-C.")
@_as_json
def status(**options: Any) -> None:
    """Show each model's state, revisions, workers, memory, traffic and last error.

    Traffic is that of the last minute. Workers and memory are those of one replica. Unknown names
    that callers asked for are listed too. The exit status is 1 if a model has failed.
    REHOST_API_KEY is sent if it is set.
    """
    from .status import run

    sys.exit(run(**options))


@main.command()
@_name
@click.option("-f", "--follow", is_flag=True, help="Keep showing new lines, until Ctrl-C.")
@click.option(
    "-n",
    "--lines",
    type=click.IntRange(1, 999_999_999),
    default=200,
    show_default=True,
    metavar="COUNT",
    help="How many of each replica's last lines.",
)
@click.option("--errors", is_flag=True, help="Only failed requests, and other errors.")
@click.option("--id", "request_id", metavar="ID", help="Only this request id or inference id.")
@_ingress
@_no_dashboard
def logs(**options: Any) -> None:
    """Show the log of a model, an endpoint or the ingress, from all replicas on any node.

    NAME may be any name that a caller uses, such as a route or an inference component.
    """
    from .logs import run

    run(**options)
