import ast
import re
from itertools import islice
from pathlib import Path

from ....configs import ConfigError
from ...planning.archive import Archive
from ...planning.detection import outline
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import entry, own
from ..container.recipes import own_container_recipe
from . import APP
from .module import locate

_FRAMEWORKS = ("Flask", "FastAPI", "Starlette", "Quart")
_STARTUP_FILES = ("wsgi.py", "serve", "Dockerfile")
_MAX_FILES = 200


class WebContract(Contract):
    name = "web"
    order = 200
    keys = (APP,)
    overrides_image = True

    def detect(self, archive: Archive) -> str | None:
        return "`app` is set" if APP.of(archive) else None

    def advice(self, archive: Archive) -> str | None:
        folders = own.code_folders(archive)
        files = [
            file
            for top in folders
            for pattern in ("*.py", "*/*.py")
            for file in sorted(top.glob(pattern))
        ]
        found: dict[str, tuple[Path, str]] = {}
        for path in islice(dict.fromkeys(files), _MAX_FILES):
            if path.is_file() and b"/invocations" in path.read_bytes():
                top = max(filter(path.is_relative_to, folders), key=lambda each: len(each.parts))
                module = ".".join(path.relative_to(top).with_suffix("").parts)
                for framework, name in _applications(path):
                    found[f"{module.removesuffix('.__init__')}:{name}"] = path, framework
        likeliest = _started(list(found), folders) or [
            app for app, (path, _) in found.items() if path == entry.peek(archive)
        ]
        choices = likeliest or list(found)
        if len(choices) > 1:
            keys = " or ".join(f"`app: {each}`" for each in choices)
            return f"The code has several web applications. Set the one that was served: {keys}."
        for app in choices:
            return f"{found[app][0].name} is a {found[app][1]} application. Set `app: {app}`."
        return None

    def recipe(self, archive: Archive) -> Recipe:
        if not (app := APP.of(archive)):
            raise ConfigError("The contract web needs `app`, such as predictor:app.")
        code, script = locate(archive)
        recipe = own_container_recipe(archive, "web.handler", code, script)
        recipe.report.hooks = [app]
        if script:
            recipe.report.problems += _problems(script, app)
        else:
            recipe.report.warnings.append(
                f"The model's files have no module {app.partition(':')[0]}, so it must be an "
                "installed package. Code that is elsewhere goes in `script`."
            )
        return recipe


def _applications(path: Path) -> list[tuple[str, str]]:
    """Return the framework and name of each application in the file, or else of each factory."""
    makers, instances, factories = {name: name for name in _FRAMEWORKS}, {}, {}
    for statement in outline.parse_or_empty(path).body:
        called = [_called(node) for node in ast.walk(statement)]
        if not (framework := next((makers[name] for name in called if name in makers), None)):
            continue
        if isinstance(statement, ast.FunctionDef):
            makers[statement.name] = framework
            if len(statement.args.args) == len(statement.args.defaults):
                factories[f"{statement.name}()"] = framework
        elif isinstance(statement, ast.Assign):
            instances[ast.unparse(statement.targets[0])] = framework
        elif isinstance(statement, ast.AnnAssign):
            instances[ast.unparse(statement.target)] = framework
    return [(framework, name) for name, framework in (instances or factories).items()]


def _started(apps: list[str], folders: list[Path]) -> list[str]:
    """Return the applications whose module is named in the container's start-up files."""
    files = [folder / name for folder in folders for name in _STARTUP_FILES]
    startup_text = "\n".join(file.read_text(errors="replace") for file in files if file.is_file())
    modules = re.findall(r"(?:import|from) ([\w.]+)|([\w.]+):[a-z_]", startup_text)
    return [app for app in apps if any(app.partition(":")[0] in pair for pair in modules)]


def _problems(script: Path, app: str) -> list[str]:
    name = re.split(r"[:.(]", app[app.index(":") :])[1]
    if not outline.may_define(script, name):
        return [f"`app` names {name}, which {script.name} does not define."]
    return [
        f"{script.name} starts a server of its own on line {node.lineno}, so importing it never "
        'ends. Move that line under `if __name__ == "__main__":`.'
        for node in outline.parse_or_empty(script).body
        if isinstance(node, ast.Expr)
        and ast.unparse(node).startswith((f"{name}.run(", "uvicorn.run("))
    ]


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


CONTRACT = WebContract()
