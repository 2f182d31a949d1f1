"""The cells of a line of CSV, which filters and joins count. Each keeps its spelling and quotes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ....configs.transform import Transform
from ....handlers.codecs import media, tables

_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_CELLS = {s: re.compile(rf"[{s}]({_QUOTED.pattern}[^{s}]*|[^{s}]*)") for s in ",;\t|"}
# Matches a comma-separated row such as user|7,1.5,2.
_ENDS_IN_NUMBERS = re.compile(r"(,[-+.\deE]*){2}$")
HEAD_BYTES, _LINES_READ = 1 << 18, 100


@dataclass(frozen=True)
class Layout:
    separator: str = ","
    trailing: int = 0  # how many separators end each of the first lines

    @classmethod
    def of(cls, head: bytes, job: Transform) -> Self:
        """A file's layout, from its start."""
        is_filtered = job.input_filter != "$"
        if media.essence(job.content_type) != media.CSV or not (is_filtered or job.joins):
            return cls()
        # The last line may be incomplete.
        found = head.splitlines()[: -1 if len(head) == HEAD_BYTES else None]
        lines = [line.decode("latin-1") for line in found[:_LINES_READ] if line.strip()]
        # A tab after a comma is padding, not a separator.
        bare = [re.sub(r",\s+", ",", _QUOTED.sub(_placeholder, line)) for line in lines]
        separator = next((s for s in ";\t|" if _separates(s, bare, is_filtered)), ",")
        ends = (len(line) - len(line.rstrip(separator)) for line in bare)
        return cls(separator, min(ends, default=0))

    def cells(self, record: bytes) -> list[str]:
        line = record.decode(errors="surrogateescape")
        if '"' not in line:
            return line.split(self.separator)
        return _CELLS[self.separator].findall(self.separator + line)

    def ends_in_quotes(self, record: bytes) -> bool:
        return any(cell[:1] == '"' and not _QUOTED.match(cell) for cell in self.cells(record))


def _placeholder(quoted: re.Match[str]) -> str:
    return "0" if tables.is_number(quoted[0][1:-1]) else "x"


def _separates(separator: str, lines: Sequence[str], is_filtered: bool) -> bool:
    """Return whether most lines use this separator, and do not merely contain it in a cell.

    Lines with no numbers may be a single column of text, so they count only with an input filter.
    """
    rows = [line.split(separator) for line in lines if separator in line]
    commas = {line.count(",") for line in lines}
    if len(commas) == 1 and commas != {0} and len(set(map(len, rows))) > 1:
        return False
    alike = sum(
        any(map(_is_number, row))
        or (is_filtered and "," not in row[0] and not _ENDS_IN_NUMBERS.search(row[-1]))
        for row in rows
    )
    return 2 * alike > len(lines)


def _is_number(cell: str) -> bool:
    """Return whether the cell is a number, allowing a decimal comma or thousands separators."""
    return tables.is_number(re.sub(r"[.,](?=\d{3})", "", cell).replace(",", "."))
