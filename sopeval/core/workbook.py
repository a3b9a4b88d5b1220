"""Read the sheets of an XLSX file as text cells."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE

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
    """Spell a number with the zeros that a format such as `00000` or `0.00` adds, never rounded."""
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's own precision
    whole, _, fraction = f"{abs(exact):f}".partition(".")
    if padded := _PADDED.fullmatch(number_format):
        whole, fraction = whole.zfill(len(padded[1])), fraction.ljust(len(padded[2] or ""), "0")
    return f"{'-' if exact < 0 else ''}{whole}{'.' if fraction else ''}{fraction}"
