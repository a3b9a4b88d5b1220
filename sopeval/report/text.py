"""Tables for a terminal, laid out so that nothing is cut off."""

import io
from collections.abc import Iterator
from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable

from sopeval.analysis.table import Column, Row, Table
from sopeval.report.cells import show
from sopeval.terminal import printable

# These go in a line above the rows that share them, which leaves the width to the figures.
_HEADED = ("model", "baseline")
_GAP = 2


def as_text(table: Table, width: int) -> str:
    out = io.StringIO()
    console = Console(file=out, width=width, markup=False, highlight=False, emoji=False, color_system=None)
    headed = [column for column in table.columns if column.name in _HEADED]
    columns = [column for column in table.columns if column not in headed]
    console.print(table.title)
    for heading, group in groupby(table.rows, lambda row: _heading(row, headed)):
        rows = list(group)
        console.print(f"\n{heading}")
        for part in _parts(columns, rows, width):
            console.print(_grid(part, rows))
    for note in table.notes:
        console.print(printable(note))
    return "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines())


def _heading(row: Row, headed: list[Column]) -> str:
    return ", ".join(f"{column.heading}: {show(row[column.name], 'name')}" for column in headed)


def _width(column: Column, rows: list[Row]) -> int:
    return max(
        map(cell_len, [*column.heading.split(), *(show(row[column.name], column.unit) for row in rows)])
    )


def _parts(columns: list[Column], rows: list[Row], width: int) -> Iterator[list[Column]]:
    """Split the figures over as many grids as the width needs. Each repeats the names."""
    names = [column for column in columns if column.unit == "name"]
    part: list[Column] = []
    for column in (column for column in columns if column not in names):
        if part and sum(_width(c, rows) + _GAP for c in [*names, *part, column]) - _GAP > width:
            yield names + part
            part = []
        part.append(column)
    yield names + part


def _grid(columns: list[Column], rows: list[Row]) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        grid.add_column(
            column.heading,
            justify="left" if column.unit == "name" else "right",
            max_width=_width(column, rows),
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*(show(row[column.name], column.unit) for column in columns))
    return grid
