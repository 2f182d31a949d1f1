"""Chooses which of a repository's models are loaded, and which answers /invocations."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path

from ....configs import ConfigError, LoadError
from ....sources import layout
from ...planning.archive import Archive
from ..container import entry
from ..container.variables import is_multi_model
from . import config as configs
from . import repository, variables
from .config import naming
from .repository import Entry
from .variables import ADDITIONAL_ARGS, DEFAULT_MODEL


class Selection:
    """Loads what the image did: the default model, its members, and those named by --load-model."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self.settings = archive, variables.read(archive.env)
        self._entries: dict[str, Entry] = {}
        self._members: dict[str, list[str]] = {}
        self.refused: dict[str, str] = {}  # for each model that is not served, the reason
        if not (folders := repository.folders(archive)):
            names = ", ".join(path.name for path in layout.entries(archive.root)[:12]) or "nothing"
            raise LoadError(
                "A Triton repository holds NAME/config.pbtxt and NAME/VERSION/FILE, such as "
                f"resnet/1/model.onnx. This archive holds {names}."
            )
        self._inside = repository.path_inside(archive)
        for name, folder in folders.items():
            self._read(name, folder)
        below = () if self._inside is None else (*self._members, self._inside)
        # The path that the archive's root had in the container.
        self.place = os.path.normpath(os.path.join(entry.MODEL_DIR, *below))
        self.choose_one = (
            f"Set {DEFAULT_MODEL} in `env` to the model for /invocations, one of "
            f"{', '.join(self._members)}."
        )
        self.default = self._default()

    def at_start(self) -> dict[str, Entry]:
        names = [self.default, *self.settings.also_loaded]
        if not self.default or "*" in names:
            names = [*filter(None, [self.default]), *self._members]
        return dict(pair for name in names for pair in self._with_members(name).items())

    def on_demand(self, loaded: Collection[str], fits: Callable[[Entry], bool]) -> dict[str, Entry]:
        """Return the other models that can run on the libraries chosen for those in `loaded`."""
        found: dict[str, Entry] = {}
        for name in [name for name in self._members if name not in loaded]:
            try:
                needed = self._with_members(name)
                if not all(map(fits, needed.values())):
                    raise LoadError(
                        f"Model {name} needs other libraries than {self.default}. To load both, "
                        f"add --load-model={name} to {ADDITIONAL_ARGS} in `env`."
                    )
                found.update(needed)
            except LoadError as error:
                self.refused[name] = str(error)
        return found

    def _read(self, name: str, folder: Path) -> None:
        members = []
        try:
            with naming(name):
                config = repository.read_config(folder, name, self.settings)
                # Only in a repository must the names match: a lone folder may just wrap the model's
                # files.
                if self._inside is None and config["name"] != name:
                    raise LoadError(f"config.pbtxt names it {config['name']}. Use its folder's.")
                name, members = config["name"], [s["model_name"] for s in configs.steps(config)]
                self._entries[name] = repository.read(folder, config, self.settings)
        except LoadError as error:
            self.refused[name] = str(error)
        self._members[name] = members

    def _default(self) -> str:
        names, multi_model = list(self._members), is_multi_model(self._archive.env)
        if self.settings.default_model and not multi_model:
            if self.settings.default_model not in names:
                raise ConfigError(f"The archive has no such model. {self.choose_one}")
            return self.settings.default_model
        members = {member for each in self._members.values() for member in each}
        tops = [name for name in names if name not in members]
        if multi_model:
            tops = [name for name in tops if self._members[name]] or tops
        if len(tops) == 1:
            return tops[0]
        if multi_model:
            raise LoadError(
                "An archive of a multi-model endpoint holds one model, or one ensemble with its "
                f"members. This one has {', '.join(names)}: pack them apart."
            )
        if self._archive.options.image:
            raise ConfigError(f"The archive has several models. {self.choose_one}")
        return ""

    def _with_members(self, name: str, ancestors: tuple[str, ...] = ()) -> dict[str, Entry]:
        if name in ancestors:
            raise LoadError(f"The ensemble {name} is among its own members.")
        if name not in self._members:
            subject = f"The ensemble {ancestors[-1]}" if ancestors else "--load-model in `env`"
            raise LoadError(f"{subject} names {name}, which is not in the archive.")
        if name not in self._entries:
            raise LoadError(self.refused[name])
        found = {name: self._entries[name]}
        for member in self._members[name]:
            found.update(self._with_members(member, (*ancestors, name)))
        with naming(name):
            repository.check_members(found[name], found)
        return found
