"""Tables of text cells. Nothing is converted: `02101` keeps its zero and `None` stays a word."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE, read_text
from sopeval.core.values import Json, normalize_name

_ZIP = b"PK\x03\x04"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_PADDED = re.compile(r"(0+)(?:\.(0+))?")


def is_workbook(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError:
        return False  # the text reader says why
    if start == _OLD_EXCEL:
        raise UsageError(f"{path} is an .xls file, or has a password. Save it as plain .xlsx or as CSV.")
    return start == _ZIP


def read_sheets(path: Path, limit: int) -> dict[str, list[tuple[int, list[str]]]]:
    """The numbered rows of each visible sheet. `limit` bounds the unpacked size in bytes."""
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
                sheet.title: list(_sheet_rows(sheet, formulas[sheet.title], path))
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
            }
    except UsageError:
        raise
    except Exception:  # a damaged archive fails in the zip, XML and cell layers alike
        raise UsageError(f"{path} is not text, nor a readable .xlsx file. Save it as .xlsx or CSV.") from None


def _sheet_rows(values: Any, formulas: Any, path: Path) -> Iterator[tuple[int, list[str]]]:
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
    """A format such as `00000` or `0.00` adds its zeros. No format rounds the value."""
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's own precision
    whole, _, fraction = f"{abs(exact):f}".partition(".")
    if padded := _PADDED.fullmatch(number_format):
        whole, fraction = whole.zfill(len(padded[1])), fraction.ljust(len(padded[2] or ""), "0")
    return f"{'-' if exact < 0 else ''}{whole}{'.' if fraction else ''}{fraction}"


LARGEST_TABLE = 512 * MEGABYTE
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_COMMA_NUMBER = re.compile(r"-?[0-9]+(?:,[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")

NumberedCells = tuple[int, list[str]]


@dataclass(frozen=True)
class TableRow:
    line: int
    cells: dict[str, str]


@dataclass(frozen=True)
class _Columns:
    """The names that a caller asks for, by their keys."""

    required: dict[str, str]
    known: dict[str, str]

    def found_in(self, lines: Iterable[NumberedCells]) -> int:
        """The most required columns that one of the first rows names."""
        top = islice(lines, _ROWS_ABOVE_HEADER)
        return max((len(self.required.keys() & map(normalize_name, cells)) for _, cells in top), default=0)


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[TableRow]:
    """Read CSV, TSV, XLSX or JSONL that has the `required` columns, however it spells them.

    Required and optional columns come back under the names asked for, and the others as the file has them.
    """
    wanted = {normalize_name(name): name for name in required}
    columns = _Columns(wanted, {normalize_name(name): name for name in optional} | wanted)
    if is_workbook(path):
        return _rows(_filled(_only_sheet(path, columns)), columns, path)
    text = read_text(path, LARGEST_TABLE)
    if path.suffix.casefold() in (".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
        return _json_rows(text, columns, path)

    def best_match(delimiter: str) -> int:
        try:
            return columns.found_in(_split(text, delimiter, path, strict=False))
        except UsageError:
            return 0

    delimiter = max(_DELIMITERS, key=best_match)
    rows = _rows(_split(text, delimiter, path, strict=True), columns, path)
    if delimiter == ";":
        _use_decimal_points(rows)
    return rows


def _filled(lines: Iterable[NumberedCells]) -> Iterator[NumberedCells]:
    return ((line, [cell.strip() for cell in cells]) for line, cells in lines if "".join(cells).strip())


def _only_sheet(path: Path, columns: _Columns) -> list[NumberedCells]:
    sheets = read_sheets(path, LARGEST_TABLE)
    found = {name: columns.found_in(_filled(lines)) for name, lines in sheets.items()}
    if len(fitting := [name for name in sheets if found[name] == len(columns.required)]) > 1:
        raise UsageError(f"{path}: the sheets {fitting[0]!r} and {fitting[1]!r} both hold a table. Keep one.")
    return sheets[max(sheets, key=found.__getitem__)] if sheets else []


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


def _use_decimal_points(rows: list[TableRow]) -> None:
    """Spreadsheets that separate with `;` write 12.5 as `12,5`. A column of only `1,250` proves nothing."""
    for name in rows[0].cells if rows else ():
        filled = [row.cells[name] for row in rows if row.cells[name]]
        proven = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in filled)
        if proven and all(map(_COMMA_NUMBER.fullmatch, filled)):
            for row in rows:
                row.cells[name] = row.cells[name].replace(",", ".")


def _rows(lines: Iterator[NumberedCells], columns: _Columns, path: Path) -> list[TableRow]:
    header = _find_header(lines, columns, path)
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


def _find_header(lines: Iterator[NumberedCells], columns: _Columns, path: Path) -> list[str]:
    missing = list(columns.required)
    for line, cells in islice(lines, _ROWS_ABOVE_HEADER):
        keys = {normalize_name(cell) for cell in cells}
        lacking = [name for name in columns.required if name not in keys]
        if not lacking:
            _refuse_twins(cells, path, line)
            return [columns.known.get(normalize_name(cell), cell) for cell in cells]
        missing = min(missing, lacking, key=len)
    names = ", ".join(columns.required[name] for name in missing)
    raise UsageError(f"{path} has no column named {names}. Add it to the header row.")


def _refuse_twins(names: Iterable[str], path: Path, line: int) -> None:
    seen = set()
    for name in names:
        if normalize_name(name) and normalize_name(name) in seen:
            raise UsageError(f"{path}, line {line}: two columns are named {name!r}. Rename one.")
        seen.add(normalize_name(name))


def _json_rows(text: str, columns: _Columns, path: Path) -> list[TableRow]:
    """One object on each line. A name that a line lacks is a blank cell."""
    records = [
        (line, _json_cells(written, path, line))
        for line, written in enumerate(text.split("\n"), 1)
        if written.strip()
    ]
    header: dict[str, str] = {}
    for name in (name for _, cells in records for name in cells):
        header.setdefault(normalize_name(name), columns.known.get(normalize_name(name), name))
    if lacking := [name for wanted, name in columns.required.items() if wanted not in header]:
        raise UsageError(f"{path} has no column named {', '.join(lacking)}. Add it to each line.")
    blank = dict.fromkeys(header.values(), "")
    return [
        TableRow(line, blank | {header[normalize_name(name)]: cell for name, cell in cells.items()})
        for line, cells in records
        if any(cells.values())
    ]


def _json_cells(written: str, path: Path, line: int) -> dict[str, str]:
    try:
        record = json.loads(written)
        # Again, for each number as it is spelled and for a name that stands twice.
        pairs = json.loads(written, parse_int=str, parse_float=str, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UsageError(f"{path}, line {line}: not a JSON object. Write one whole object on each line.")
    _refuse_twins((name for name, _ in pairs), path, line)
    return {name: _json_cell(record[name], spelled) for name, spelled in pairs}


def _json_cell(value: Json, spelled: Json) -> str:
    if isinstance(spelled, str):
        return spelled.strip().encode(errors="replace").decode()  # JSON can spell half a character
    return "" if value is None or value != value else json.dumps(value, ensure_ascii=False)
