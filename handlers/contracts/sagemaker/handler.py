from __future__ import annotations

from pathlib import Path

from ....sources.workspace.views import Workspace
from ...interface import Handler
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import Placement
from ..container.defaults import Defaults
from ..container.handler import ScriptHandler
from ..container.process import enter_container


def load(
    archive: Archive, script: Path | None, placement: Placement, workspace: Workspace
) -> Handler:
    enter_container(archive, script, placement)
    defaults = Defaults(archive, placement)
    return ScriptHandler(script and usercode.import_file(script), defaults, archive, placement)
