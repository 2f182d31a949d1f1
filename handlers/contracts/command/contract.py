import shutil
from pathlib import Path

from ....configs import ConfigError
from ...planning.archive import Archive
from ...planning.detection.contract import Contract
from ...planning.plan import Recipe
from ..container import own
from ..container.recipes import own_container_recipe
from . import COMMAND, words


class CommandContract(Contract):
    name = "command"
    order = 100
    keys = (COMMAND,)
    overrides_image = True

    def detect(self, archive: Archive) -> str | None:
        return "`command` is set" if COMMAND.of(archive) else None

    def advice(self, archive: Archive) -> str | None:
        for folder in own.code_folders(archive):
            if words.is_script(folder / "serve"):
                return (
                    "The script serve starts a server of its own. Set `command: [./serve]`, and "
                    f"have it listen on the port in {words.PORT_VARIABLE}."
                )
        return None

    def recipe(self, archive: Archive) -> Recipe:
        if not (command := COMMAND.of(archive)):
            raise ConfigError("The contract command needs `command`, such as [python, main.py].")
        code, files = words.own_files(archive)
        script = next(filter(words.is_python, files.values()), None)
        recipe = own_container_recipe(archive, "command.handler", code, script)
        program, warnings = command[0], recipe.report.warnings
        # Do not let `serve` be looked up on PATH, where it would find Ray's command of that name.
        if 0 not in files and (Path(program).name == program == "serve" or program.startswith(".")):
            raise ConfigError(
                f"args.command: {program} is not among the model's files. Give its folder as "
                "`script`."
            )
        if 0 not in files and program != "python" and not shutil.which(program):
            warnings.append(f"{program} is not on this machine, unless a requirement brings it.")
        # The program has workers of its own, and reads the variables for these settings itself.
        recipe.settings |= {"workers": 1, "batch": {}}
        recipe.packages.needed = ["psutil"]
        recipe.report.hooks, recipe.report.worker_per_core = [Path(program).name], False
        return recipe


CONTRACT = CommandContract()
