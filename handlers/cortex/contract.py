import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from pathspec import GitIgnoreSpec

from ...configs import LoadError, ModelArgs, cortex
from ...sources.workspace import Workspace
from .. import imports, usercode
from ..contract import Archive, Contract, Placement
from ..interface import Handler

_USUAL_NAMES = ("cortex.yaml", "cortex.yml", "model-server-config.yaml", "nucleus.yaml")
_NOT_RUN = ("dependencies.sh", "conda-packages.txt")
_RUNTIMES = {"onnx": "onnxruntime", "tensorflow": "tensorflow"}


class CortexContract(Contract):
    name = "cortex"
    fixed_path = "/mnt/project"
    private_tmp = True

    def detect(self, archive: Archive) -> str | None:
        if archive.from_hub:
            return None
        if archive.named_file or archive.args.api:
            return "`source` names a YAML file" if archive.named_file else "`api` is set"
        found = _yaml_files(archive)
        return f"{found[0].name} describes a Cortex API" if found else None

    def parts(self, archive: Archive) -> list[dict[str, Any]]:
        names = cortex.api_names(_yaml_file(archive))
        return [{"api": name} for name in names] if len(names) > 1 and not archive.args.api else []

    def script(self, archive: Archive) -> Path | None:
        if not (name := api_of(archive).code):
            return None
        if not (archive.root / name).is_file():
            raise LoadError(
                f"The YAML names {name}, which is not in the project {archive.root.name}."
            )
        return archive.root / name

    def check(self, archive: Archive) -> dict[str, Any]:
        if archive.script:
            raise LoadError("A Cortex project's YAML names its code. Remove `script`.")
        api = api_of(archive)
        if script := self.script(archive):
            usercode.parse(script)
        outline = usercode.outline(script)
        hooks = {"init", "predict", "pre_inference", "post_inference"} & outline.functions
        hooks |= {name for name in outline.classes if name.endswith(("Predictor", "Handler"))}
        facts = {"name": api.name, "route_prefix": api.endpoint, "hooks": sorted(hooks)}
        return facts | {"warnings": _warnings(archive, api), "runs_jobs": api.is_batch}

    def configure(self, archive: Archive) -> ModelArgs:
        settings = api_of(archive).settings
        dotenv = archive.root / ".env"
        if dotenv.is_file() and not self.leaves_out(archive)(".env"):
            values = {
                k: v
                for k, v in dotenv_values(dotenv, encoding="utf-8-sig").items()
                if v is not None
            }
            settings = settings | {"env": settings["env"] | values}
        return archive.args.with_defaults(settings)

    def leaves_out(self, archive: Archive) -> Callable[[str], bool]:
        path = archive.root / ".cortexignore"
        lines = path.read_text("utf-8-sig").splitlines() if path.is_file() else []
        ignored, own = GitIgnoreSpec.from_lines(lines), _yaml_file(archive).name
        return lambda relative: relative != own and ignored.match_file(relative)

    def requirements_file(self, archive: Archive) -> Path | None:
        path = archive.root / api_of(archive).requirements
        return path if path.is_file() else None

    def runtime(self, archive: Archive) -> tuple[str, str] | None:
        runtime = api_of(archive).runtime
        return (_RUNTIMES[runtime], usercode.extra(runtime)) if runtime in _RUNTIMES else None

    def load(self, archive: Archive, placement: Placement, workspace: Workspace) -> Handler:
        from . import batch, predictors, realtime

        api = api_of(archive)
        if api.is_batch and placement.job is None:
            return batch.Submissions(api, archive, placement)
        predictor = predictors.build(api, archive, placement, workspace.path / "models")
        if api.is_batch:
            return batch.Worker(predictor)
        return realtime.RealtimeHandler(api, predictor, archive, placement)

    def prepare_imports(self) -> None:
        module = {"logger": logging.getLogger("cortex")}
        imports.stand_in("cortex_internal", lambda: {"cortex_internal.lib.log": module})


def api_of(archive: Archive) -> cortex.Api:
    return cortex.read(_yaml_file(archive), archive.args.api, archive.args.cortex.release)


def _warnings(archive: Archive, api: cortex.Api) -> list[str]:
    found = [f"{name} is not run." for name in _NOT_RUN if (archive.root / name).is_file()]
    if api.ignored:
        found.append(f"These keys have no meaning here: {', '.join(api.ignored)}.")
    return found


def _yaml_files(archive: Archive) -> list[Path]:
    """Other products use the usual name too, and projects use other names, so content decides."""
    candidates = [
        path for path in archive.with_suffix(".yaml", ".yml") if path.stat().st_size < 1 << 20
    ]
    found = [path for path in candidates if cortex.api_names(path)]
    return [path for path in found if path.name in _USUAL_NAMES][:1] or found


def _yaml_file(archive: Archive) -> Path:
    if archive.named_file:
        return archive.root / archive.named_file
    found = _yaml_files(archive) or [archive.root / _USUAL_NAMES[0]]
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise LoadError(f"The project has several API files ({names}). Name one as `source`.")
    return found[0]
