"""Parts for writing a task generator whose labels are balanced and whose ids say nothing."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import TypeVar

T = TypeVar("T")


def deck(rng: Random, items: Iterable[T]) -> Iterator[T]:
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
