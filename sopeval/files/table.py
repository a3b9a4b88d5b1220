"""Tables of text cells. Nothing is converted: `02101` keeps its zero and `None` stays a word."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sopeval.errors import UsageError
from sopeval.files.text import MEGABYTE, read_text
from sopeval.values import key

LARGEST_TABLE = 512 * MEGABYTE
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20

NumberedCells = tuple[int, list[str]]


@dataclass(frozen=True)
class TableRow:
    line: int
    cells: dict[str, str]


def read_table(path: Path, required: Sequence[str]) -> list[TableRow]:
    """Read a delimited file whose header has the `required` columns, however it spells them.

    Required columns come back under the names asked for, and the others as the file has them.
    """
    text = read_text(path, LARGEST_TABLE)
    wanted = {key(name): name for name in required}

    def best_match(delimiter: str) -> int:
        try:
            top = list(islice(_split(text, delimiter, path, strict=False), _ROWS_ABOVE_HEADER))
        except UsageError:
            return 0
        return max((len(wanted.keys() & map(key, cells)) for _, cells in top), default=0)

    return _rows(_split(text, max(_DELIMITERS, key=best_match), path, strict=True), wanted, path)


def _split(text: str, delimiter: str, path: Path, *, strict: bool) -> Iterator[NumberedCells]:
    csv.field_size_limit(LARGEST_TABLE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}. Check the quotes in that row.") from None


def _rows(lines: Iterator[NumberedCells], wanted: dict[str, str], path: Path) -> list[TableRow]:
    header = _find_header(lines, wanted, path)
    rows = []
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                "Put quotes round any value that holds the separator."
            )
        if [key(cell) for cell in cells[:3]] == [key(name) for name in header[:3]]:
            continue  # the header again, where two files were joined
        cells += [""] * (len(header) - len(cells))
        rows.append(TableRow(line, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return rows


def _find_header(lines: Iterator[NumberedCells], wanted: dict[str, str], path: Path) -> list[str]:
    missing = list(wanted)
    for line, cells in islice(lines, _ROWS_ABOVE_HEADER):
        keys = [key(cell) for cell in cells]
        lacking = [name for name in wanted if name not in keys]
        if not lacking:
            if twice := next((cell for cell in cells if key(cell) and keys.count(key(cell)) > 1), None):
                raise UsageError(f"{path}, line {line}: two columns are named {twice!r}. Rename one.")
            return [wanted.get(key(cell), cell) for cell in cells]
        missing = min(missing, lacking, key=len)
    names = ", ".join(wanted[name] for name in missing)
    raise UsageError(f"{path} has no column named {names}. Add it to the header row.")
