"""Brings a transform's output up to date with its input. The caller supplies the scoring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....sources.places import Place
from . import files, outputs
from .files import InputFile
from .outputs import Outputs
from .writing import ScoringResult

_ROUNDS = 3  # how many times to score an input that changes while the job runs


@dataclass
class Summary:
    records: dict[str, int]  # the number of records in each file that got an output
    failures: dict[str, str]  # by file name, the text to print after that name
    skipped: int
    untried: int  # files not tried because the job stopped early
    others: int  # see `Outputs.count_others`


def complete(
    inputs: Sequence[InputFile],
    place: Place,
    job_digest: str,
    score: Callable[[Sequence[InputFile], Outputs], ScoringResult],
    force: bool = False,
) -> Summary:
    records, failures, redone = dict[str, int](), dict[str, str](), set[str]()
    with outputs.opened(place, job_digest) as output:
        inputs = files.in_threads(files.identified, inputs)
        todo = inputs if force else output.unfinished(inputs)
        for rounds_left in range(_ROUNDS, -1, -1):
            if not todo:
                break
            for file in todo:
                redone.add(file.name)
                records.pop(file.name, None)
                failures.pop(file.name, None)
            if not rounds_left:
                output.discard(todo)
                message = ": It keeps changing. Run the job again when the file is whole."
                failures |= {file.name: message for file in todo}
                break
            result = score(todo, output)
            records |= result.records
            failures |= result.failures
            if result.is_stopped:
                break
            before, inputs = inputs, files.in_threads(files.refreshed, inputs)
            todo = [new for old, new in zip(before, inputs, strict=True) if new != old]
        for name in failures:
            output.note_failure(name)
        for name, error in output.unremoved.items():
            failures[name] = f"{failures.get(name, ':')} Remove its old output yourself: {error}"
        untried = len(redone) - len(records) - len(failures)
        return Summary(
            records, failures, len(inputs) - len(redone), untried, output.count_others(inputs)
        )
