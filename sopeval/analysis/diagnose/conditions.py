"""The conditions that a pattern may be made of, each with the bits that it takes to state.

One that looks like a misplaced threshold is the cheapest. Sets of cases are bit masks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal

from sopeval.analysis.diagnose.cases import DAYS, Variable, names
from sopeval.core.values import Json, canonical, normalize_name, number, to_text
from sopeval.sop.model import Step

_UNNAMED_BITS = 3
_BOUNDARY_BITS = 2
_MOST_VALUES = 24
_NUMBER = re.compile(r"(?<![\w.])[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


@dataclass(frozen=True)
class Condition:
    variable: Variable
    words: str
    holds: int
    bits: float


class Columns:
    """What one step had to go by, in every case that reached it."""

    def __init__(self, step: Step, rows: Mapping[int, Mapping[Variable, Json]]) -> None:
        self._step = step
        self._columns: dict[Variable, dict[object, int]] = defaultdict(lambda: defaultdict(int))
        self._spellings: dict[object, str] = {}
        for case, row in rows.items():
            for variable, value in row.items():
                exact = number(value)
                form = canonical(value) if exact is None else exact
                self._columns[variable][form] |= 1 << case
                self._spellings.setdefault(form, to_text(value))

    def conditions(self, among: int, lost: int) -> Iterator[Condition]:
        varying = {
            variable: here
            for variable, column in self._columns.items()
            if len(here := [form for form, cases in column.items() if cases & among]) > 1
        }
        for variable, here in varying.items():
            column = self._columns[variable]
            is_named = variable.is_period or names(self._step, variable.name)
            naming = math.log2(len(varying) + 1) + (0 if is_named else _UNNAMED_BITS)
            numbers = {form: cases for form, cases in column.items() if isinstance(form, Decimal)}
            yield from _one_sided(variable, numbers, among, lost, naming)
            yield from _beside(_stated(self._step, variable), variable, numbers, among, lost, naming)
            if len(here) > _MOST_VALUES:
                continue
            bits = naming + math.log2(len(here))
            for form in here:
                if column[form].bit_count() > 1:  # else it is as good as a task's id
                    yield Condition(variable, f"is {self._spellings[form]}", column[form], bits)
                if len(here) > 2:
                    yield Condition(variable, f"is not {self._spellings[form]}", ~column[form], bits + 1)


def _one_sided(
    variable: Variable, column: Mapping[Decimal, int], among: int, lost: int, bits: float
) -> Iterator[Condition]:
    for words, descending in (("is at most", False), ("is at least", True)):
        ordered = sorted(column, reverse=descending)
        here = [value for value in ordered if column[value] & among]
        for place, holds in _growing(here, column, lost):
            # The lost cases are at the edge of their kind, and the cases beyond come to another end.
            at_boundary = bool(column[here[0]] & lost) and here[0] != ordered[0]
            cost = bits + math.log2(len(here)) - _BOUNDARY_BITS * at_boundary
            yield Condition(variable, f"{words} {here[place]}", holds, cost)


def _beside(
    stated: set[Decimal],
    variable: Variable,
    column: Mapping[Decimal, int],
    among: int,
    lost: int,
    bits: float,
) -> Iterator[Condition]:
    """Ranges that start at a threshold in the step's text. A narrow one is the likelier."""
    here = sorted(value for value, cases in column.items() if cases & among)
    for limit in sorted(stated):
        above, below = [v for v in here if v > limit], [v for v in reversed(here) if v < limit]
        for side in (above, below, *([[limit, *above], [limit, *below]] if limit in here else [])):
            for place, holds in _growing(side, column, lost):
                low, high = sorted((side[0], side[place]))
                span = f"is {low}" if low == high else f"is from {low} to {high}"
                cost = bits + math.log2(len(stated)) + math.log2(place + 1) - 1
                yield Condition(variable, f"{span} (the step's threshold is {limit})", holds, cost)


def _growing(values: list[Decimal], column: Mapping[Decimal, int], lost: int) -> Iterator[tuple[int, int]]:
    """Runs of values from the first, each ending at a lost case's: the place of its end, and its cases."""
    ends = [place for place, value in enumerate(values) if column[value] & lost]
    tried = set(ends[:: -math.ceil(len(ends) / _MOST_VALUES)]) if ends else set()
    holds = 0
    for place, value in enumerate(values):
        holds |= column[value]
        if place in tried:
            yield place, holds


def _stated(step: Step, variable: Variable) -> set[Decimal]:
    """The numbers that follow a name in a step's text, up to the end of the clause or the next name."""
    if variable.is_period:
        return set(map(Decimal, DAYS.findall(step.body)))
    spelling = r"[\W_]".join(map(re.escape, normalize_name(variable.name).split("_")))
    clauses = re.findall(
        rf"(?<!\w){spelling}(?!\w)((?:(?!\w_|\. |go to step)[^;\n])*)", step.body, re.IGNORECASE
    )
    return {Decimal(text.replace(",", "")) for clause in clauses for text in _NUMBER.findall(clause)}
