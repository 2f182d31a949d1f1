"""Times every contract through each interface, on a small input and a large one."""

import argparse
import itertools
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
from moto.server import ThreadedMotoServer
from support import free_port, sagemaker

from ..servers import Server, Setting
from ..workloads import ECHO
from . import families, interfaces, scripts
from .case import Case
from .interfaces import BUCKET, Timing, command_s, config_of

_PARTS = ("check", "import", "serve", "transform")


def checked(cases: list[Case], home: Path, _: Any) -> Iterator[Timing]:
    for case in _one_for_each_model(cases):
        yield Timing(case.title, "check", "", command_s("check", config_of(case, home)))


def imported(cases: list[Case], home: Path, s3: Any) -> Iterator[Timing]:
    """Imports an account with an endpoint for each archive that has an image, and one with ten."""
    containers = {}
    for case in _one_for_each_model(cases):
        args = case.application["args"]
        if (image := args.get("image", case.image)) and Path(args["source"]).is_dir():
            with tarfile.open(packed := home / f"{case.name}.tar.gz", "w:gz") as archive:
                archive.add(args["source"], ".")
            s3.upload_file(str(packed), BUCKET, packed.name)
            containers[case.name] = {"Image": image, "ModelDataUrl": f"s3://{BUCKET}/{packed.name}"}
    for copies, region in ((1, "eu-west-1"), (10, "eu-west-2")) if containers else ():
        account = sagemaker.Account(region)
        for (name, container), number in itertools.product(containers.items(), range(copies)):
            model = account.model(f"{name}-{number}", container)
            account.endpoint(model, sagemaker.variant(model))
        with sagemaker.front() as (url, _):
            os.environ["AWS_ENDPOINT_URL"] = url
            config, size = home / f"{region}.yaml", f"{copies * len(containers)} endpoints"
            yield Timing(
                "An account",
                "import",
                size,
                command_s("import", "--region", region, "--write", config),
            )
        yield Timing("An account", "check", size, command_s("check", config))


def served(cases: list[Case], home: Path, s3: Any) -> Iterator[Timing]:
    sources = sorted({f"s3://{BUCKET}/", *(case.application["args"]["source"] for case in cases)})
    # Only the Serve config may name a program.
    fixed = [case.application for case in cases if "command" in case.application["args"]]
    # In this environment, since nothing can be installed offline.
    with Server("rehost", ECHO, Setting(), (), fixed, Path(sys.prefix), sources) as server:
        url = "--url", f"http://127.0.0.1:{server.port}"
        for name, (first, *others) in itertools.groupby(cases, lambda case: case.name):
            is_deployed = first.application not in fixed
            seconds = command_s("deploy", config_of(first, home, is_deployed), *url)
            if is_deployed:
                yield Timing(first.title, "deploy", "", seconds)
            for case in (first, *others):
                yield from interfaces.served(server, s3, case)
            for each in [f"{name}-later", *[name] * is_deployed]:
                command_s("remove", each, *url)


def transformed(cases: list[Case], home: Path, _: Any) -> Iterator[Timing]:
    for case in _one_for_each_model(cases):
        yield from interfaces.transformed(case, home)


def _one_for_each_model(cases: list[Case]) -> list[Case]:
    return [next(own) for _, own in itertools.groupby(cases, lambda case: case.name)]


def _start_s3() -> Any:
    port = free_port()
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{port}",
    )
    ThreadedMotoServer("127.0.0.1", port, verbose=False).start()
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket=BUCKET)
    return s3


def _line(timing: Timing) -> str:
    plain = f"{timing.plain_s * 1000:.1f}" if timing.plain_s else ""
    return f"| {' | '.join(timing[:3])} | {timing.seconds * 1000:.1f} | {plain} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--models", nargs="+", help="the names of the applications to time")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    options, s3, timings = parser.parse_args(), _start_s3(), []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # A worker's /tmp is its own.
        cases = [*scripts.cases(home := Path(folder)), *families.cases(home)]
        cases = [case for case in cases if not options.models or case.name in options.models]
        print("| Model | Interface | Input | rehost, ms | Plain function, ms |")
        for part, run in zip(_PARTS, (checked, imported, served, transformed), strict=True):
            for timing in run(cases, home, s3) if part in options.parts else ():
                timings.append(timing)
                print(_line(timing), flush=True)
    print("\nThe calls that lose the most time against the plain function:")
    calls = [each for each in timings if each.plain_s]
    for timing in sorted(calls, key=lambda each: each.plain_s - each.seconds)[:5]:
        print(_line(timing))


if __name__ == "__main__":
    main()
