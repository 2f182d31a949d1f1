"""A transform's DataProcessing: the input filter, the join and the output filter."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ....configs import ConfigError
from ....configs.transform import Transform
from ....handlers import Response
from ....handlers.codecs import media
from .columns import Layout
from .paths import JsonPath
from .records import BadRecord, Record

_COMMAS = Layout()


class Processing:
    def __init__(self, job: Transform) -> None:
        """Raises `ConfigError` if the job's filters, join and content types do not fit together."""
        self._job = job
        self.before, self.after = JsonPath(job.input_filter), JsonPath(job.output_filter)
        self.accept = job.accept or (job.content_type if job.joins else None)
        self._ends_lines = (job.assemble_with or (job.joins and job.split_type)) == "Line"
        self._kind = _kind(job.content_type)
        if (job.joins or job.input_filter != "$") and not self._kind:
            raise ConfigError(
                "A filter or a join needs a --content-type of CSV, JSON or JSON Lines."
            )
        if job.reads_records and self._kind == "csv" and job.split_type != "Line":
            raise ConfigError("Filters and joins on CSV need --split-type Line.")
        if job.joins and _kind(self.accept) != self._kind:
            raise ConfigError("A join needs the same --accept as --content-type.")

    def body(self, records: Sequence[Record], layout: Layout) -> bytes:
        groups = self._job.groups_records
        if self._job.input_filter == "$":
            return b"".join(each.framed for each in records) if groups else records[0].payload
        bodies = []
        for each in records:
            with _blamed_on(each):
                if self._kind == "csv":
                    value = _picked(self.before, each, layout, [])
                else:
                    value = self.before(json.loads(each.payload))
                bodies.append(_written(value, self._kind))
        return b"\n".join(bodies) + b"\n" if groups else bodies[0]

    def output(self, records: Sequence[Record], layout: Layout, reply: Response) -> bytes:
        job, body = self._job, reply.body
        if job.joins or job.output_filter != "$":
            return self._processed(records, layout, reply)
        return body + b"\n" if self._ends_lines and not body.endswith(b"\n") else body

    def _processed(self, records: Sequence[Record], layout: Layout, reply: Response) -> bytes:
        span = records[0].number, records[-1].number
        # Scripts often leave the content type at their server's default.
        reply_kind = _kind(reply.content_type)
        kind = self._kind if self._job.joins else _kind(self.accept) or reply_kind
        if not kind or (
            kind == "csv" and reply_kind == "json" and reply.body.lstrip()[:1] in b"[{"
        ):
            raise BadRecord(f"The reply is {reply.content_type}, which cannot be used here.", *span)
        is_one_value = kind == "json" and not self._job.groups_records
        answers = [reply.body] if is_one_value else _lines(reply.body)
        if self._job.joins and len(answers) != len(records):
            raise BadRecord(
                f"The request had {len(records)} records and its reply has {len(answers)}, so they "
                "cannot be joined. The model must answer a line with a line; or else try "
                "--batch-strategy SingleRecord.",
                *span,
            )
        lines = []
        for index, answer in enumerate(answers):
            record = records[min(index, len(records) - 1)]
            with _blamed_on(record):
                value = json.loads(answer) if kind == "json" else _COMMAS.cells(answer)
                if not self._job.joins:
                    value = self.after(value)
                elif kind == "csv":
                    value = _picked(self.after, record, layout, value)
                else:
                    value = self.after(_joined(json.loads(record.payload), value))
                lines.append(_written(value, kind))
        is_ended = self._ends_lines or reply.body.endswith(b"\n") or self._job.groups_records
        return b"\n".join(lines) + b"\n" * is_ended


def _kind(content_type: str | None) -> str | None:
    essence = media.essence(content_type)
    return "csv" if essence == media.CSV else "json" if "json" in essence else None


def _lines(body: bytes) -> list[bytes]:
    return [line.rstrip(b"\r") for line in body.split(b"\n") if line.strip()]


def _picked(path: JsonPath, record: Record, layout: Layout, answer: list[str]) -> Any:
    """Apply a filter to a CSV line and its answer.

    Raises `BadRecord` if the columns are ambiguous.
    """
    cells = layout.cells(record.payload)
    if layout.separator != "," and any("," in cell and cell[0] != '"' for cell in cells):
        raise BadRecord(
            f"Both {layout.separator!r} and commas may separate its cells. Save the file with "
            f"commas and decimal points, and quote any cell that holds {layout.separator!r}.",
            record.number,
        )
    picked = path(cells + answer)
    if not any(_filled(cells if answer else picked)):
        raise BadRecord(
            "It has no values for the model. Remove a title or an empty row, or write nan.",
            record.number,
        )
    if layout.trailing and not any(_filled(cells[-layout.trailing :])):
        with suppress(LookupError):  # If the filter needs the trailing columns, they are real.
            otherwise = path(cells[: -layout.trailing] + answer)
            if list(_filled(otherwise)) != list(_filled(picked)):
                raise BadRecord(
                    f"The lines end in {layout.separator!r}, and {path.text} picks other values "
                    "if that adds no column. Remove it, or write nan after it.",
                    record.number,
                )
    return picked


def _filled(cells: str | list[str]) -> Iterator[str]:
    return (cell for cell in ([cells] if isinstance(cells, str) else cells) if cell.strip(' "'))


def _written(value: Any, kind: str | None) -> bytes:
    if kind == "json":
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(
            errors="backslashreplace"
        )
    return (",".join(value) if isinstance(value, list) else value).encode(errors="surrogateescape")


def _joined(source: Any, answer: Any) -> Any:
    return (source if isinstance(source, dict) else {"SageMakerInput": source}) | {
        "SageMakerOutput": answer
    }


@contextmanager
def _blamed_on(record: Record) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        message = f"The filter {error}. If the line is a title, remove it."
        raise BadRecord(message, record.number) from None
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"The record or its answer is not JSON: {error}.", record.number) from None
