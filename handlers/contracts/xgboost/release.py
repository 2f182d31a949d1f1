"""Which image a model is served as, and in which images a behaviour began."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Tuple

from ....configs import LoadError
from ...planning import marks
from ...planning.archive import Archive
from . import files

Version = Tuple[int, ...]

OUTPUT_VARIABLE = "SAGEMAKER_INFERENCE_OUTPUT"
SET_IMAGE = "Set the model's `image` to the endpoint's, such as sagemaker-xgboost:1.7-1."

SELECTS_OUTPUT = (1, 0, 1)
READS_ACCEPT = (1, 2, 2)
RESTORES_BEST_ROUND = (1, 5, 1)  # from any file, and not only from a pickle
FORGETS_BEST_ROUND = (3, 0, 5)  # unless the file is a pickle
SHIFTS_LIBSVM = (3, 2, 0)

# The release of xgboost that changed JSON and pickles. Image 1.2-1 cannot read its JSON, and
# image 3.2-0 cannot read earlier pickles.
_NEW_FORMATS = (1, 6)
# The likeliest image for a file that was saved before each release. It decides only layout.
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
    """None if the images that could have served the archive disagree."""
    if archive.image_version:
        return archive.image_version >= SHIFTS_LIBSVM
    is_too_old = any(
        _binary_header(path) or (marks.read(path).is_pickle and _saved_by(path) < _NEW_FORMATS)
        for path in files.boosters(archive)
    )
    return False if is_too_old else None


def require_agreement(archive: Archive) -> None:
    """Without `image`, the images that could have served the algorithm must give equal numbers."""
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


def name(image: Version) -> str:
    return "{}.{}-{}".format(*image)


def numbers(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)))


def _saved_by(path: Path) -> Version:
    return numbers(marks.read(path).versions.get("xgboost", "")) or FORGETS_BEST_ROUND


def _binary_header(path: Path) -> marks.BinaryHeader | None:
    with path.open("rb") as file:
        return marks.BinaryHeader.of(file.read(512))


def _has_rounds_after_its_best(path: Path) -> bool:
    """Read from the bytes, since planning has no xgboost. All images agree about a pickle."""
    content = b"" if marks.read(path).is_pickle else path.read_bytes()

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
