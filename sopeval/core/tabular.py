"""Read tables as text cells. Nothing is converted: `02101` keeps its zero and `None` stays a word."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from sopeval.core.errors import UsageError, notice
from sopeval.core.files import MEGABYTE, read_text
from sopeval.core.values import Json, normalize_name

LARGEST_TABLE = 512 * MEGABYTE
_LONGEST_HEADER = 10_000
_ROWS_ABOVE_HEADER = 20
_COMMA_NUMBER = re.compile(r"-?[0-9]+(?:,[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_ZIP = b"PK\x03\x04"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")
_PADDED = re.compile(r"(0+)(?:\.(0+))?")

NumberedCells = tuple[int, list[str]]
Names = dict[str, str]  # column names, by their normalized form


@dataclass(frozen=True)
class TableRow:
    line: int
    cells: dict[str, str]


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), numbers: Collection[str] | None = None
) -> list[TableRow]:
    """Return the rows of a CSV, TSV, XLSX or JSONL file that has the `required` columns, in any spelling.

    Required and optional columns come back under the names asked for. In the columns that `numbers`
    declares, `12,5` between semicolons becomes `12.5`.
    """
    wanted = {normalize_name(name): name for name in required}
    known = {normalize_name(name): name for name in optional} | wanted
    if is_workbook(path):
        return _rows(_only_sheet(path, wanted), wanted, known, path)
    text = read_text(path, LARGEST_TABLE)
    if path.suffix.casefold() in (".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
        return _rows(_filled(_json_lines(text, path)), wanted, known, path)
    delimiter = _sniff_delimiter(text, wanted)
    rows = _rows(_filled(_csv_lines(text, delimiter, path)), wanted, known, path)
    if delimiter == ";" and rows and numbers is not None:
        _read_decimal_commas(rows, set(map(normalize_name, numbers)), path)
    return rows


def _sniff_delimiter(text: str, wanted: Names) -> str:
    """Return the header line's delimiter. Titles, ragged rows and lists would mislead the sniffer."""

    def named(line: str) -> int:
        return sum(f"_{key}_" in f"_{normalize_name(line)}_" for key in wanted)

    lines = (match[0][:_LONGEST_HEADER] for match in re.finditer(r"(?m)^[^\w\n]*\w.*", text))
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # the most frequent wins, and not a comma inside one name
    try:
        return sniffer.sniff(max(islice(lines, _ROWS_ABOVE_HEADER), key=named, default=""), ",;\t|").delimiter
    except csv.Error:  # a single column
        return ","


def _csv_lines(text: str, delimiter: str, path: Path) -> Iterator[NumberedCells]:
    csv.field_size_limit(LARGEST_TABLE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}. Check the quotes in that row.") from None


def _filled(lines: Iterable[NumberedCells]) -> Iterator[NumberedCells]:
    return ((line, [cell.strip() for cell in cells]) for line, cells in lines if "".join(cells).strip())


def _only_sheet(path: Path, wanted: Names) -> Iterator[NumberedCells]:
    sheets = _read_sheets(path, LARGEST_TABLE, wanted)
    missing = {name: len(_find_header(_filled(lines), wanted)[1]) for name, lines in sheets.items()}
    if len(fitting := [name for name in sheets if not missing[name]]) > 1:
        raise UsageError(f"{path}: the sheets {fitting[0]!r} and {fitting[1]!r} both hold a table. Keep one.")
    return _filled(sheets[min(sheets, key=missing.__getitem__)] if sheets else [])


def _read_decimal_commas(rows: list[TableRow], numbers: set[str], path: Path) -> None:
    """Rewrite `12,5` as `12.5` in the number columns. One with only the likes of `1,250` is ambiguous."""
    for name in rows[0].cells:
        filled = [row.cells[name] for row in rows if row.cells[name]]
        proof = next((cell for cell in filled if "," in cell and not _THOUSANDS.fullmatch(cell)), None)
        unclear = None if proof else next((cell for cell in filled if "," in cell), None)
        if unclear and normalize_name(name) in numbers:
            notice(f"{path}: {unclear} in {name} is not read as a decimal. If it is one, write a point.")
        if not proof or not all(map(_COMMA_NUMBER.fullmatch, filled)):
            continue
        if normalize_name(name) in numbers:
            for row in rows:
                row.cells[name] = row.cells[name].replace(",", ".")
        else:
            notice(f"{path}: {proof} in {name} is read as text. If it is a number, write a decimal point.")


def _find_header(lines: Iterator[NumberedCells], wanted: Names) -> tuple[NumberedCells, list[str]]:
    """Consume the lines down to the header. Return it, or else the columns that the nearest line lacks."""
    missing = list(wanted.values())
    for line, cells in islice(lines, _ROWS_ABOVE_HEADER):
        keys = set(map(normalize_name, cells))
        if not (lacking := [name for key, name in wanted.items() if key not in keys]):
            return (line, cells), []
        missing = min(missing, lacking, key=len)
    return (0, []), missing


def _rows(lines: Iterator[NumberedCells], wanted: Names, known: Names, path: Path) -> list[TableRow]:
    (line, written), missing = _find_header(lines, wanted)
    if missing:
        raise UsageError(f"{path} has no column named {', '.join(missing)}. Add it, or correct its name.")
    _refuse_duplicates(written, path, line)
    header = [known.get(normalize_name(name), name) for name in written]
    keys = [normalize_name(name) for name in header]
    rows = []
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                "Put quotes round any value that holds the separator."
            )
        cells += [""] * (len(header) - len(cells))
        if all(normalize_name(cell) == name for cell, name in zip(cells, keys, strict=False)):
            continue  # the header again, where two files were joined
        rows.append(TableRow(line, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return rows


def _refuse_duplicates(names: Iterable[str], path: Path, line: int) -> None:
    seen = set()
    for name in names:
        if normalize_name(name) and normalize_name(name) in seen:
            raise UsageError(f"{path}, line {line}: two columns are named {name!r}. Rename one.")
        seen.add(normalize_name(name))


def _json_lines(text: str, path: Path) -> Iterator[NumberedCells]:
    """Yield a header of every name, and then each line's object as cells, blank where it lacks a name."""
    records = {n: _json_cells(line, path, n) for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    header: Names = {}
    for name in (name for cells in records.values() for name in cells):
        header.setdefault(normalize_name(name), name)
    yield 0, list(header.values())
    for line, cells in records.items():
        by_key = {normalize_name(name): cell for name, cell in cells.items()}
        yield line, [by_key.get(key, "") for key in header]


def _json_cells(written: str, path: Path, line: int) -> dict[str, str]:
    try:
        record = json.loads(written)
        # Again, for each number as it is spelled and for a name that stands twice.
        pairs = json.loads(written, parse_int=str, parse_float=str, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UsageError(f"{path}, line {line}: not a JSON object. Write one whole object on each line.")
    _refuse_duplicates((name for name, _ in pairs), path, line)
    return {name: _json_cell(record[name], spelled) for name, spelled in pairs}


def _json_cell(value: Json, spelled: Json) -> str:
    if isinstance(spelled, str):
        return spelled.strip().encode(errors="replace").decode()  # JSON can spell half a character
    return "" if value is None or value != value else json.dumps(value, ensure_ascii=False)


def is_workbook(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError:
        return False  # the text reader says why
    if start == _OLD_EXCEL:
        raise UsageError(f"{path} is an .xls file, or has a password. Save it as plain .xlsx or as CSV.")
    return start == _ZIP


def _read_sheets(path: Path, limit: int, wanted: Names) -> dict[str, list[NumberedCells]]:
    """Return the numbered rows of each visible sheet. `limit` bounds the unpacked size in bytes."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > limit:
                raise UsageError(
                    f"{path} unpacks to {size / MEGABYTE:.0f} MB, over the limit of {limit / MEGABYTE:g} MB. "
                    "Check that it is the right file, or split it."
                )
        data = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it drops
            values, formulas = (
                load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (True, False)
            )
            return {
                sheet.title: _unmerged(list(_sheet_rows(sheet, formulas[sheet.title], path)), sheet, wanted)
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
            }
    except UsageError:
        raise
    except Exception:  # a damaged archive fails in the zip, XML and cell layers alike
        raise UsageError(f"{path} is not text, nor a readable .xlsx file. Save it as .xlsx or CSV.") from None


def _sheet_rows(values: Any, formulas: Any, path: Path) -> Iterator[NumberedCells]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    for line, (cells, written) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        for cell, source in zip(cells, written, strict=True):
            # A formula whose result is empty text has the type "str".
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UsageError(
                    f"{path}, cell {source.coordinate}: a formula with no saved result. "
                    "Open the file in a spreadsheet program and save it."
                )
        yield line, [_text(cell.value, cell.number_format or "") for cell in cells]


def _unmerged(rows: list[NumberedCells], sheet: Any, wanted: Names) -> list[NumberedCells]:
    """Give a merged cell's value to each cell that it covers. A title or a column's name stays one cell."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # openpyxl lists merged cells only if it holds every cell in memory
        ranges = _MERGED.findall(source.read())
    own = [sum(map(bool, cells)) for _, cells in rows]
    width = max((len(cells) for _, cells in rows), default=0)
    for left, top, right, bottom in (map(int, map(str, range_boundaries(each.decode()))) for each in ranges):
        first = rows[top - 1][1] if top <= len(rows) else []
        value = first[left - 1] if left <= len(first) else ""
        is_label = value and (own[top - 1] == 1 or any(normalize_name(cell) in wanted for cell in first))
        end = left if is_label else min(right, width)
        for line, cells in rows[top - 1 : bottom] if value else ():
            if own[line - 1]:  # a row with nothing of its own only makes the one above taller
                cells += [""] * (end - len(cells))
                cells[left - 1 : end] = [value] * (end - left + 1)
    return rows


def _text(value: object, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _number(value: float, number_format: str) -> str:
    """Spell a number with the zeros that a format such as `00000` or `0.00` adds, never rounded."""
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's own precision
    whole, _, fraction = f"{abs(exact):f}".partition(".")
    if padded := _PADDED.fullmatch(number_format):
        whole, fraction = whole.zfill(len(padded[1])), fraction.ljust(len(padded[2] or ""), "0")
    return f"{'-' if exact < 0 else ''}{whole}{'.' if fraction else ''}{fraction}"
