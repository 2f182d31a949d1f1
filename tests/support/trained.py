"""Trained models on the tests' S3, as a team has them before it releases one."""

import tarfile
from dataclasses import dataclass

from . import close_to, releases, write

SKLEARN = "sagemaker-scikit-learn:1.2-1"
SKLEARN_SCRIPT = """
import joblib
def model_fn(folder):
    print("Reading the estimator")
    return joblib.load(folder + "/model.joblib")
def predict_fn(rows, model):
    return getattr(model, "predict_proba", model.predict)(rows)
"""


@dataclass(frozen=True)
class Trained:
    archive: str
    rows: list
    answers: list  # its own library's

    @property
    def expected(self):
        return close_to(self.answers, 1e-6)


def as_csv(rows):
    return "".join(",".join(map(str, row)).replace("nan", "") + "\n" for row in rows)


def upload(s3, folder):
    """Packs the folder, and returns the archive's address."""
    path, key = folder.with_suffix(".tar.gz"), f"team/{folder.parent.name}/{folder.name}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for each in folder.iterdir():
            archive.add(each, each.name)
    s3.upload_file(str(path), "models", key)
    return f"s3://models/{key}"


def by_release(s3, image, folder, files=None):
    """The models that this image's library trains, by name. Each archive also gets the files."""
    answers = releases.save(image, folder)
    rows = answers.pop("rows")
    return {
        name: Trained(upload(s3, write(folder / name, files or {})), rows, own)
        for name, own in answers.items()
    }
