"""Decides which XGBoost image to imitate, and records the image in which each behaviour began."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Tuple

from ....configs import LoadError
from ...planning.archive import Archive
from ...planning.libraries import provenance
from . import files

Version = Tuple[int, ...]

OUTPUT_VARIABLE = "SAGEMAKER_INFERENCE_OUTPUT"
SET_IMAGE = "Set the model's `image` to the endpoint's, such as sagemaker-xgboost:1.7-1."

SELECTS_OUTPUT = (1, 0, 1)
READS_ACCEPT = (1, 2, 2)
RESTORES_BEST_ROUND = (1, 5, 1)  # uses the best round of any file, not only of a pickle
FORGETS_BEST_ROUND = (3, 0, 5)  # again uses the best round only of a pickle
SHIFTS_LIBSVM = (3, 2, 0)
# From this xgboost release, a file's base score is a list, which earlier releases silently misread.
# This release also drops support for the old formats.
LIST_SCORES = (3, 1)

# The release of xgboost that changed JSON and pickles. Image 1.2-1 cannot read its JSON, and
# image 3.2-0 cannot read earlier pickles.
_NEW_FORMATS = (1, 6)
# Maps an xgboost release to the most likely image for a file saved before that release. The guess
# affects only the format of replies.
_GUESSES = {
    (1, 0): (0, 90, 2),
    (1, 1): (1, 0, 1),
    (1, 3): (1, 2, 2),
    (1, 4): (1, 3, 1),
    (1, 6): (1, 5, 1),
    (2, 0): (1, 7, 1),
}


def of(archive: Archive) -> Version:
    if archive.image_version:
        return archive.image_version
    saved_by = max(map(_saved_by, files.boosters(archive)), default=FORGETS_BEST_ROUND)
    return next((image for end, image in _GUESSES.items() if saved_by < end), FORGETS_BEST_ROUND)


def shifts_libsvm(archive: Archive) -> bool | None:
    """Whether libsvm indices may count from 1, or None if the possible images disagree."""
    if archive.image_version:
        return archive.image_version >= SHIFTS_LIBSVM
    return False if any(map(_has_old_format, files.boosters(archive))) else None


def require_agreement(archive: Archive) -> None:
    """Without `image`, refuse a model for which the possible images would predict differently."""
    served = files.served(archive)
    if early := [path.name for path in served if _has_rounds_after_its_best(path)]:
        doubt = f"{early[0]} stopped early: images 1.5 and 1.7 use its best round, and others all."
    elif archive.env.get(OUTPUT_VARIABLE) and _saved_by(served[0]) < (1,):
        doubt = f"{OUTPUT_VARIABLE} works from image 1.0-1, and this file also fits those for 0.90."
    elif (
        len(served) > 1
        and files.ENSEMBLE_VARIABLE not in archive.env
        and all(_binary_header(path) or _saved_by(path) < _NEW_FORMATS for path in served)
    ):
        doubt = "The archive has several models: images before 1.2-2 use one, and later ones all."
    else:
        return
    raise LoadError(f"{doubt} {SET_IMAGE}")


def unreadable(archive: Archive, by_script: bool) -> list[str]:
    """Return a message for each file that the image's xgboost cannot load correctly.

    With a script, files that are too old are not reported, because the script may never load them.
    """
    image, options = archive.image_version, archive.options
    if not image or options.libraries == "server" or not isinstance(options.requirements, str):
        return []

    def is_too_old(path: Path) -> bool:
        if image >= LIST_SCORES:
            return _has_old_format(path)
        return provenance.read(path).is_pickle and _saved_by(path) < (1,) and image >= (1, 1)

    return [
        f"The xgboost of image {name(image)} cannot read {path.name} rightly. Set `image` to the "
        "endpoint's, or remove it to use the release that saved the file."
        for path in (files.boosters(archive) if by_script else files.served(archive))
        if image < LIST_SCORES <= _saved_by(path) or (not by_script and is_too_old(path))
    ]


def name(image: Version) -> str:
    return "{}.{}-{}".format(*image)


def numbers(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)))


def _saved_by(path: Path) -> Version:
    return numbers(provenance.read(path).versions.get("xgboost", "")) or FORGETS_BEST_ROUND


def _has_old_format(path: Path) -> bool:
    is_old_pickle = provenance.read(path).is_pickle and _saved_by(path) < _NEW_FORMATS
    return is_old_pickle or bool(_binary_header(path))


def _binary_header(path: Path) -> provenance.BinaryHeader | None:
    with path.open("rb") as file:
        return provenance.BinaryHeader.of(file.read(512))


def _has_rounds_after_its_best(path: Path) -> bool:
    """Whether the model has trees after its best round, read from the file without xgboost.

    Pickles are not examined, because all images treat them alike.
    """
    content = b"" if provenance.read(path).is_pickle else path.read_bytes()

    def stated(key: bytes) -> int:
        found = re.search(key + rb"\D{1,12}(\d+)", content)
        return int(found[1]) if found else 0

    if not (limit := stated(b"best_ntree_limit")):
        return False
    trees, outputs = stated(b"num_trees"), max(stated(b"num_class"), stated(b"num_target"))
    header, count = _binary_header(path), re.search(rb"(?s)\0{7}(?:gbtree|dart)(....)", content)
    if header and count:
        trees, outputs = struct.unpack("<i", count[1])[0], header.classes
    return limit * max(outputs, 1) < trees
