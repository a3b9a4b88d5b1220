"""Render tables in each `--format`."""

import csv
import io
import json
import re
import shutil
from collections.abc import Callable, Mapping

from sopeval.analysis.table import Row, Table
from sopeval.errors import UsageError
from sopeval.report.cells import show
from sopeval.report.text import as_text
from sopeval.values import Json

Tables = Mapping[str, Table]
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def text(tables: Tables) -> str:
    width = shutil.get_terminal_size((100, 24)).columns
    return "\n".join(as_text(table, width) for table in tables.values())


def markdown(tables: Tables) -> str:
    return "\n".join(_markdown_table(table) for table in tables.values())


def _markdown_table(table: Table) -> str:
    def escaped(cell: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", cell)

    lines = [
        [column.heading for column in table.columns],
        ["---" if column.unit == "name" else "---:" for column in table.columns],
        *([escaped(show(row[c.name], c.unit)) for c in table.columns] for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"## {table.title}", grid, *map(escaped, table.notes)]) + "\n"


def as_json(tables: Tables) -> str:
    """One table is a list of objects. Several are an object of such lists, by name."""
    rows = {name: [_ordered(table, row) for row in table.rows] for name, table in tables.items()}
    return json.dumps(next(iter(rows.values())) if len(rows) == 1 else rows, indent=2, allow_nan=False) + "\n"


def as_csv(tables: Tables) -> str:
    if len(tables) != 1:
        raise UsageError(f"A CSV file holds one table. Name it with --table: {', '.join(tables)}.")
    (table,) = tables.values()
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(column.name for column in table.columns)
    writer.writerows([_inert(value) for value in _ordered(table, row).values()] for row in table.rows)
    return out.getvalue()


def _ordered(table: Table, row: Row) -> Row:
    return {column.name: row[column.name] for column in table.columns}


def _inert(value: Json) -> Json:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + show(value, "name")


FORMATS: dict[str, Callable[[Tables], str]] = {
    "text": text,
    "markdown": markdown,
    "csv": as_csv,
    "json": as_json,
}
