"""Runs uv, with the settings that pip would use on this machine."""

import ast
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from uv import find_uv_bin

from ...configs import Address
from ...configs.model import inherited_variables
from .. import cache
from ..errors import Outage, SourceError

# Maps pip's settings to uv's variables. Arguments would let `ps` show a URL's password.
_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "retries": "UV_HTTP_RETRIES",
    "keyring-provider": "UV_KEYRING_PROVIDER",
}
_FLAGS = ("no-index", "pre")
_FLAGS_FOR_REQUIREMENTS = ("no-deps", "require-hashes")
# These variables change what pip installs, and rehost has no equivalent for them.
_REFUSED = ("PIP_EDITABLE", "PIP_IGNORE_REQUIRES_PYTHON", "PIP_REQUIREMENT", "PIP_UPGRADE")
_INDEXES = ("CA_REPOSITORY_ARN", "PIP_EXTRA_INDEX_URL", "PIP_INDEX_URL")
_OWN_INDEX = {"UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_TORCH_BACKEND"}
_CODEARTIFACT = re.compile(r"arn:[^:]+:codeartifact:([^:]+):([^:]+):repository/([^/]+)/(.+)")
_UNREACHABLE = re.compile(r"Failed to fetch|error sending request|network was disabled")


class Installer:
    def __init__(self, env: Mapping[str, str]) -> None:
        """`env` holds a model's variables, which override the machine's."""
        self._env = env

    def run(self, *arguments: str | Path) -> None:
        """Run uv. Raises `SourceError` with uv's reason if it fails."""
        self._run(arguments, self._variables)

    def pip(self, command: str, arguments: list[str], lines: list[str], torch_backend: str) -> str:
        """Run `uv pip` and return its output. `lines` are the model's own requirements, if any."""
        settings, variables = self._pip_settings, dict(self._variables)
        if lines and (refused := [name for name in _REFUSED if self._env.get(name)]):
            raise SourceError(f"{refused[0]} is not supported. Put its effect in `requirements`.")
        names = (*_FLAGS, *_FLAGS_FOR_REQUIREMENTS) if lines else _FLAGS
        flags = [f"--{name}" for name in names if _is_on(settings.get(name, ""))]
        for name in ("no-binary", "only-binary"):
            flags += [f"--{name}={each}" for each in re.findall(r"[^\s,]+", settings.get(name, ""))]
        # A model's own constraints are already in `lines`, and hashes fix every version.
        if "PIP_CONSTRAINT" not in self._env and "--require-hashes" not in [*flags, *arguments]:
            files = settings.get("constraint", "").split()
            flags += [f"--constraints={_absolute(each)}" for each in files]
        has_own_index = any(re.match(r"-i|--index-url|--no-index", line) for line in lines)
        if has_own_index:  # pip prefers the file's index, but uv prefers the variables'.
            variables = {
                k: v for k, v in variables.items() if k not in ("UV_INDEX_URL", "UV_DEFAULT_INDEX")
            }
        elif lines and self._env.get("CA_REPOSITORY_ARN"):
            variables["UV_INDEX_URL"] = self._codeartifact_index
        whole = ["pip", command, *flags, *arguments]
        # Add PyTorch's index only if no index is set, since an operator's choice is a policy.
        if not (has_own_index or "--no-index" in flags or variables.keys() & _OWN_INDEX):
            try:
                return self._run([*whole, f"--torch-backend={torch_backend}"], variables)
            except SourceError as error:
                # Retry on the default index, which also has a build of each torch version.
                if "torch" not in str(error):
                    raise
        return self._run(whole, variables)

    def create(self, folder: Path, python: str) -> None:
        self._run(["venv", "--allow-existing", "--python", python, folder], inherited_variables())

    def _run(self, arguments: Sequence[str | Path], variables: Mapping[str, str]) -> str:
        with cache.downloads() as downloads:
            own = {"UV_CACHE_DIR": str(downloads), "UV_NO_WRAP": "1", "NO_COLOR": "1"}
            result = subprocess.run(
                [find_uv_bin(), "--no-config", "--quiet", *arguments],
                env={**own, **variables},
                cwd=cache.folder(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        if result.returncode:
            reason = without_credentials(" ".join(result.stderr.split()).removeprefix("error: "))
            is_outage = bool(_UNREACHABLE.search(reason))
            if len(reason) > 700:  # After a failed build, uv prints the build's whole output.
                reason = f"{reason[:350]} … {reason[-350:]}"
            raise (Outage if is_outage else SourceError)(reason.rstrip(".") + ".")
        return result.stdout

    @cached_property
    def _codeartifact_index(self) -> str:
        """The index URL that SageMaker's toolkits gave pip. Its token expires after some hours."""
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError

        if not (arn := _CODEARTIFACT.fullmatch(self._env["CA_REPOSITORY_ARN"])):
            raise SourceError("CA_REPOSITORY_ARN is not the ARN of a CodeArtifact repository.")
        domain = {"domain": arn[3], "domainOwner": arn[2]}
        try:
            client = boto3.Session().client("codeartifact", arn[1])
            token = client.get_authorization_token(**domain)["authorizationToken"]
            found = client.get_repository_endpoint(**domain, repository=arn[4], format="pypi")
        except (BotoCoreError, ClientError) as error:
            raise SourceError(
                f"The repository of CA_REPOSITORY_ARN cannot be used: {error}."
            ) from None
        return f"{found['repositoryEndpoint'].rstrip('/')}/simple/".replace(
            "://", f"://aws:{token}@"
        )

    @cached_property
    def _variables(self) -> dict[str, str]:
        settings = self._pip_settings
        found = {name: settings[key] for key, name in _VARIABLES.items() if settings.get(key)}
        if links := settings.get("find-links", "").split():
            # pip ignores a missing folder, but uv fails on it.
            usable = [each for each in links if not Address(each).is_local or os.path.exists(each)]
            found["UV_FIND_LINKS"] = ",".join(map(_absolute, usable))
        if timeout := settings.get("timeout") or settings.get("default-timeout"):
            found["UV_HTTP_TIMEOUT"] = timeout.partition(".")[0]
        # Like pip, take the best version of all indexes.
        found["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        found = {name: " ".join(value.split()) for name, value in found.items() if value}
        return {**inherited_variables(), **found, **self._env}

    @cached_property
    def _pip_settings(self) -> dict[str, str]:
        listing = subprocess.run(
            [sys.executable, "-m", "pip", "config", "list"],
            env={**inherited_variables(), **self._env},
            capture_output=True,
            text=True,
        ).stdout
        # pip prints each value in quotes. Skip empty values, as pip does.
        return {
            key: ast.literal_eval(value)
            for section in ("global", "install", ":env:")
            for key, value in re.findall(rf"^{section}\.([\w-]+)=(...+)$", listing, re.MULTILINE)
        }


def index_settings(env: Mapping[str, str]) -> tuple[str, ...]:
    """The model's variables that choose a package index, without their credentials."""
    return tuple(without_credentials(f"{name}={env[name]}") for name in _INDEXES if env.get(name))


def without_credentials(text: str) -> str:
    return re.sub(r"://[^/\s]+@", "://***@", text)


def _absolute(location: str) -> str:
    return os.path.abspath(location) if Address(location).is_local else location


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true", "yes", "on")
