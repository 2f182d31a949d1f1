import re
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from pathspec import GitIgnoreSpec

from ....configs import LoadError, cortex
from ...planning.archive import MODEL, Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract, Conventions
from ...planning.plan import Files, Packages, Recipe, Report
from ...runtimes import TENSORFLOW_PACKAGES
from . import API, MOUNTS, POLL_S, RELEASE
from .project import api_of, yaml_file, yaml_files

# Matches shell commands that only install unpinned system packages, and so pin no library.
_APT = re.compile(r"set -\w+|(sudo )?apt(-get)? ([\w\s.+-]|\\\n)+|rm -rf /var/lib/apt/lists/\*")
_RUNTIMES = {"python": [], "onnx": ["onnxruntime"], "tensorflow": TENSORFLOW_PACKAGES}


class CortexContract(Contract):
    name = "cortex"
    order = 300
    keys = (API, MOUNTS, POLL_S, RELEASE)
    overrides_image = True
    conventions = Conventions(
        markers=("cortex.yaml", "cortex.YAML"),
        project_files=(".yaml", ".yml"),
        ignore_files=(".cortexignore",),
    )

    def detect(self, archive: Archive) -> str | None:
        if archive.from_hub:
            return None
        if archive.named_file or API.of(archive):
            return "`source` names a YAML file" if archive.named_file else "`api` is set"
        found = yaml_files(archive)
        return f"{found[0].name} describes a Cortex API" if found else None

    def parts(self, archive: Archive) -> list[dict[str, Any]]:
        names = cortex.api_names(yaml_file(archive))
        return [{"api": name} for name in names] if len(names) > 1 and not API.of(archive) else []

    def recipe(self, archive: Archive) -> Recipe:
        if archive.script:
            raise LoadError("A Cortex project's YAML names its code. Remove `script`.")
        api = api_of(archive)
        script = _script(archive, api)
        script_outline = outline.of(script)
        hooks = {"init", "predict", "pre_inference", "post_inference"} & script_outline.functions
        hooks |= {
            name for name in script_outline.classes if name.endswith(("Predictor", "Handler"))
        }
        requirements = _project_file(archive, api.requirements)
        # Every Cortex image had these packages, so projects seldom list them.
        packages = ["boto3", "pyyaml", "requests", "starlette", "python-multipart"]
        if api.dialect.json_tricks:
            packages.append("json-tricks")
        return Recipe(
            loader="cortex.handler",
            fixed_paths={"/mnt/project": f"{MODEL}/."},
            script=archive.portable(script),
            settings=api.settings | {"env": api.settings["env"] | _dotenv(archive)},
            runs_jobs=api.is_batch,
            # Predictors' constructors download to paths such as /tmp/model.
            files=Files(left_out=_ignore_patterns(archive), keeps_tmp_content=False),
            packages=Packages(packages + _RUNTIMES[api.runtime], archive.portable(requirements)),
            report=Report(
                name=api.name,
                route_prefix=api.endpoint,
                is_asynchronous=api.is_async,
                hooks=sorted(hooks),
                warnings=[*_system_packages(archive, api), *_ignored_key_warnings(api)],
            ),
        )


def _script(archive: Archive, api: cortex.Api) -> Path | None:
    if not api.code:
        return None
    if not (archive.root / api.code).is_file():
        raise LoadError(f"The YAML names {api.code}, which is not in the project.")
    return archive.root / api.code


def _ignore_patterns(archive: Archive) -> list[str]:
    path = archive.root / ".cortexignore"
    if not path.is_file():
        return []
    return [*path.read_text("utf-8-sig").splitlines(), f"!/{yaml_file(archive).name}"]


def _project_file(archive: Archive, name: str) -> Path | None:
    """Return a file of the project, or None if it is missing or .cortexignore excludes it."""
    is_left_out = GitIgnoreSpec.from_lines(_ignore_patterns(archive)).match_file(name)
    return archive.root / name if (archive.root / name).is_file() and not is_left_out else None


def _code_of(path: Path | None) -> str:
    """A file's text without its comments."""
    text = path.read_text("utf-8-sig", errors="replace") if path else ""
    return re.sub(r"(?m)(^|[ \t])#.*", "", text).strip()


def _dotenv(archive: Archive) -> dict[str, dict[str, str] | str]:
    path = _project_file(archive, ".env")
    if found := re.search(r"(?m)(\w+)=[^'\n]*(\$[\w(]|`)", _code_of(path)):
        raise LoadError(
            f"In .env, {found[1]} needs a shell to expand it, and rehost runs none. Write its "
            "value out, in single quotes if it holds a $, or name a variable as ${NAME}."
        )
    values = dotenv_values(path, encoding="utf-8-sig") if path else {}
    return {  # USE_GPU stays in plain text because it is read before secrets are resolved.
        name: value if name == "USE_GPU" else {"hidden": value}
        for name, value in values.items()
        if value is not None
    }


def _system_packages(archive: Archive, api: cortex.Api) -> list[str]:
    """Refuse a shell script, conda file or custom image that could set library versions.

    A script that only runs apt gets a warning instead.
    """
    if archive.options.requirements != "auto":
        return []
    script = _code_of(_project_file(archive, api.shell_file))
    commands = filter(None, map(str.strip, re.split(r"&&|;|(?<!\\)\n", script)))
    unused = {
        api.shell_file: not all(_APT.fullmatch(each.lstrip("\\\n\t ")) for each in commands),
        api.conda_file: _code_of(_project_file(archive, api.conda_file)),
        f"the image {api.image}": api.image and "cortexlabs/" not in api.image,
    }
    if name := next(filter(unused.get, unused), None):
        raise LoadError(
            f"rehost does not run {name}, on which the answers may depend. List its Python "
            f"packages and those of {api.requirements}, with their pins, under `requirements`, "
            "and install the rest on the nodes."
        )
    return [f"The nodes need the system packages of {api.shell_file}."] if script else []


def _ignored_key_warnings(api: cortex.Api) -> list[str]:
    return [f"These keys have no meaning here: {', '.join(api.ignored)}."] if api.ignored else []


CONTRACT = CortexContract()
