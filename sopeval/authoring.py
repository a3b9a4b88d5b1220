"""Parts for writing a domain's mock tools and its task generator. The built-in domains use only these.

Example:
    from sopeval.authoring import integer, lookup

    get_risk = lookup("get_risk", "Get an order's risk.", key="order_id", returns={"score": integer})
"""

from collections.abc import Iterable, Iterator
from random import Random
from typing import TypeVar

from sopeval.core.values import Json, structure, values_equal
from sopeval.domain.tools.lookup import (
    Column,
    Reader,
    boolean,
    decimal,
    find_row,
    integer,
    lookup,
    nested,
    refuse_empty,
    refuse_mismatch,
    text,
)
from sopeval.domain.tools.tool import Row, make_tool, suggesting

__all__ = [
    "Column",
    "Json",
    "Reader",
    "Row",
    "boolean",
    "decimal",
    "deck",
    "find_row",
    "integer",
    "lookup",
    "make_tool",
    "nested",
    "refuse_empty",
    "refuse_mismatch",
    "serials",
    "structure",
    "suggesting",
    "text",
    "values_equal",
]

_T = TypeVar("_T")


def deck(rng: Random, items: Iterable[_T]) -> Iterator[_T]:
    """Yield the items for ever, reshuffled each round, so that every prefix is nearly balanced."""
    cards = list(items)
    while True:
        rng.shuffle(cards)
        yield from cards


def serials(rng: Random, digits: int) -> Iterator[str]:
    """Yield random strings of digits that never repeat, until all are used."""
    used: set[int] = set()
    while len(used) < 10**digits:
        if (serial := rng.randrange(10**digits)) not in used:
            used.add(serial)
            yield f"{serial:0{digits}d}"
