"""Declare a tool that finds a task's row and returns some of its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sopeval.core.errors import BadCall
from sopeval.core.values import Json, structure, values_equal
from sopeval.domain.tools.tool import Dataset, Row, Tool, make_tool

Reader = Callable[[str], Json]


def text(cell: str) -> str | None:
    """Return a cell as it is written, or None if it is blank."""
    return cell or None


def integer(cell: str) -> int | None:
    """Return a cell such as "3" or "3.0" as an int, or None if it is blank."""
    return int(float(cell)) if cell else None


def decimal(cell: str) -> float | None:
    """Return a cell such as "2.5" as a float, or None if it is blank."""
    return float(cell) if cell else None


def boolean(cell: str) -> bool | None:
    """Return True for "true", "yes" or "1" in any case, None for a blank, and otherwise False."""
    return cell.casefold() in ("true", "yes", "1") if cell else None


def nested(cell: str) -> Json:
    """Return the list or object in a cell such as "['a', 'b']", written as JSON or as Python."""
    return structure(cell)


@dataclass(frozen=True)
class Column:
    """The source of a lookup's result, where the two have different names.

    Args:
        name: The column of the task table.
        read: Converts the cell's text.

    Example:
        returns={"score": Column("risk_score", integer)}
    """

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
    writes: bool = False,
) -> Tool:
    """Make a tool that finds a row by one argument, and returns some of its columns.

    Args:
        name, description: What the model sees.
        key: The argument, and column, that finds the row.
        returns: Each result key with the reader of its column; or one Column, for a bare value.
        matching: Arguments, with their types, that must equal the row's columns of the same names.
        requiring: Arguments, with their types, that must not be empty and are otherwise ignored.
        writes: True if it stands for a tool that changes things, such as one that opens a ticket.

    Example:
        get_risk = lookup("get_risk", "Get an order's risk.", key="order_id", returns={"score": integer})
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

    return make_tool(name, description, {key: str, **matched, **ignored}, body, writes=writes)


def find_row(data: Dataset, column: str, value: str) -> Row:
    """Return the row whose `column` holds `value`, or raise BadCall: `find_row(data, "order_id", "A1")`."""
    row = data.find(column, value) if value else None
    if row is None:
        raise BadCall(f"No record has {column} {value!r}. Pass it exactly as it was given.")
    return row


def refuse_empty(arguments: Mapping[str, Json]) -> None:
    """Raise BadCall if an argument is empty text, list or object: `refuse_empty({"reason": reason})`."""
    for argument, value in arguments.items():
        if value in ("", [], {}):
            raise BadCall(f"Argument {argument} must not be empty.")


def refuse_mismatch(row: Row, key: str, arguments: Mapping[str, Json]) -> None:
    """Raise BadCall if an argument differs from its column. The message never reveals the cell.

    Args:
        row: The row that the call is about.
        key: The column that names the row in the message.
        arguments: The values given, by column.

    Example:
        refuse_mismatch(row, "order_id", {"quantity": quantity})
    """
    for argument, value in arguments.items():
        if not values_equal(value, row[argument]):
            raise BadCall(f"{argument} {value!r} does not match the record for {key} {row[key]!r}.")
