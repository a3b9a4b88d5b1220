"""Declare a tool that finds a task's row and returns some of its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sopeval.core.errors import BadCall
from sopeval.core.values import Json, structure, values_equal
from sopeval.domain.tools.tool import Dataset, Row, Tool, make_tool

Reader = Callable[[str], Json]


def text(cell: str) -> str | None:
    return cell or None


def integer(cell: str) -> int | None:
    return int(float(cell)) if cell else None


def decimal(cell: str) -> float | None:
    return float(cell) if cell else None


def boolean(cell: str) -> bool | None:
    return cell.casefold() in ("true", "yes", "1") if cell else None


def nested(cell: str) -> Json:
    """A list or object, written in the cell as JSON or in Python's style."""
    return structure(cell)


@dataclass(frozen=True)
class Column:
    """A result that comes from a column of another name."""

    name: str
    read: Reader = text


def lookup(
    name: str,
    description: str,
    *,
    key: str,
    returns: Mapping[str, Reader | Column] | Column,
    matching: Mapping[str, Any] | None = None,
    requiring: Mapping[str, Any] | None = None,
) -> Tool:
    """Make a lookup tool.

    Args:
        key: The argument, and column, that finds the row.
        returns: Each result key with the reader of its column; or one Column, for a bare value.
        matching: Arguments, with their types, that must equal the row's columns of the same names.
        requiring: Arguments, with their types, that must not be empty and are otherwise ignored.
    """
    matched, ignored = dict(matching or {}), dict(requiring or {})

    def body(data: Dataset, arguments: dict[str, Json]) -> Json:
        row = find_row(data, key, arguments[key])
        refuse_empty({argument: arguments[argument] for argument in ignored})
        refuse_mismatch(row, key, {argument: arguments[argument] for argument in matched})
        if isinstance(returns, Column):
            return returns.read(row[returns.name])
        return {
            result: how.read(row[how.name]) if isinstance(how, Column) else how(row[result])
            for result, how in returns.items()
        }

    return make_tool(name, description, {key: str, **matched, **ignored}, body)


def find_row(data: Dataset, column: str, value: str) -> Row:
    row = data.find(column, value) if value else None
    if row is None:
        raise BadCall(f"No record has {column} {value!r}. Pass it exactly as it was given.")
    return row


def refuse_empty(arguments: Mapping[str, Json]) -> None:
    for argument, value in arguments.items():
        if value in ("", [], {}):
            raise BadCall(f"Argument {argument} must not be empty.")


def refuse_mismatch(row: Row, key: str, arguments: Mapping[str, Json]) -> None:
    """Say which argument differs from the row, but never what the row holds."""
    for argument, value in arguments.items():
        if not values_equal(value, row[argument]):
            raise BadCall(f"{argument} {value!r} does not match the record for {key} {row[key]!r}.")
