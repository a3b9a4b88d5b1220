"""Search one step's values for a simple pattern that tells lost cases from won ones.

A pattern is scored by the bits that it saves in listing the lost cases, less the bits that it takes to
state. So a step with many values wins nothing by having more to choose from. Sets of cases are bit masks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from heapq import nlargest

from sopeval.analysis.diagnose.cases import DAYS, Variable, mentions
from sopeval.core.values import Json, canonical, normalize_name, number, to_text
from sopeval.sop.model import Step

_EXCEPTION_BITS = 4
# A lost case that a suspect leaves unexplained needs a second fault.
_SECOND_FAULT_BITS = 5
_CONDITION_BITS = 1
_BEAM = 6
_MOST_CONDITIONS = 3
_UNNAMED_BITS = 3
_BOUNDARY_BITS = 2
_MOST_VALUES = 24
_NUMBER = re.compile(r"(?<![\w.])[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


@dataclass(frozen=True)
class Predicate:
    """A test of one variable, the cases that pass it, and the bits that it takes to state."""

    variable: Variable
    words: str
    holds: int
    bits: float


class StepValues:
    """The values that one step had to go by, in every case that reached it."""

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

    def conditions(self, among: int, lost: int) -> Iterator[Predicate]:
        """Yield the tests to try on some cases. One that looks like a misplaced threshold is cheapest."""
        varying = {
            variable: here
            for variable, column in self._columns.items()
            if len(here := [form for form, cases in column.items() if cases & among]) > 1
        }
        for variable, here in varying.items():
            column = self._columns[variable]
            is_named = variable.is_period or mentions(self._step, variable.name)
            naming = math.log2(len(varying) + 1) + (0 if is_named else _UNNAMED_BITS)
            numbers = {form: cases for form, cases in column.items() if isinstance(form, Decimal)}
            yield from _one_sided(variable, numbers, among, lost, naming)
            yield from _near_thresholds(
                _thresholds(self._step, variable), variable, numbers, among, lost, naming
            )
            if len(here) > _MOST_VALUES:
                continue
            bits = naming + math.log2(len(here))
            for form in here:
                if column[form].bit_count() > 1:  # else it is as good as a task's id
                    yield Predicate(variable, f"is {self._spellings[form]}", column[form], bits)
                if len(here) > 2:
                    yield Predicate(variable, f"is not {self._spellings[form]}", ~column[form], bits + 1)


def _one_sided(
    variable: Variable, column: Mapping[Decimal, int], among: int, lost: int, bits: float
) -> Iterator[Predicate]:
    for words, descending in (("is at most", False), ("is at least", True)):
        ordered = sorted(column, reverse=descending)
        here = [value for value in ordered if column[value] & among]
        for place, holds in _prefix_masks(here, column, lost):
            # The lost cases are at the edge of their kind, and the cases beyond come to another end.
            at_boundary = bool(column[here[0]] & lost) and here[0] != ordered[0]
            cost = bits + math.log2(len(here)) - _BOUNDARY_BITS * at_boundary
            yield Predicate(variable, f"{words} {here[place]}", holds, cost)


def _near_thresholds(
    stated: set[Decimal],
    variable: Variable,
    column: Mapping[Decimal, int],
    among: int,
    lost: int,
    bits: float,
) -> Iterator[Predicate]:
    """Yield ranges that start at a threshold in the step's text. A narrow one is the likelier."""
    here = sorted(value for value, cases in column.items() if cases & among)
    for limit in sorted(stated):
        above, below = [v for v in here if v > limit], [v for v in reversed(here) if v < limit]
        for side in (above, below, *([[limit, *above], [limit, *below]] if limit in here else [])):
            for place, holds in _prefix_masks(side, column, lost):
                low, high = sorted((side[0], side[place]))
                span = f"is {low}" if low == high else f"is from {low} to {high}"
                cost = bits + math.log2(len(stated)) + math.log2(place + 1) - 1
                yield Predicate(variable, f"{span} (the step's threshold is {limit})", holds, cost)


def _prefix_masks(
    values: list[Decimal], column: Mapping[Decimal, int], lost: int
) -> Iterator[tuple[int, int]]:
    """Yield (index, case bitmask) for each prefix of `values` that ends at a lost case's value."""
    ends = [place for place, value in enumerate(values) if column[value] & lost]
    tried = set(ends[:: -math.ceil(len(ends) / _MOST_VALUES)]) if ends else set()
    holds = 0
    for place, value in enumerate(values):
        holds |= column[value]
        if place in tried:
            yield place, holds


def _thresholds(step: Step, variable: Variable) -> set[Decimal]:
    """Return the numbers after a name in a step's text, up to the clause's end or the next name."""
    if variable.is_period:
        return set(map(Decimal, DAYS.findall(step.body)))
    spelling = r"[\W_]".join(map(re.escape, normalize_name(variable.name).split("_")))
    clauses = re.findall(
        rf"(?<!\w){spelling}(?!\w)((?:(?!\w_|\. |go to step)[^;\n])*)", step.body, re.IGNORECASE
    )
    return {Decimal(text.replace(",", "")) for clause in clauses for text in _NUMBER.findall(clause)}


@dataclass(frozen=True)
class Pattern:
    conditions: tuple[Predicate, ...]
    holds: int
    rest: int
    """The cases that it is set against."""
    gain: float
    """The bits saved, against losses that fall at random. It says whether there is a pattern at all."""
    score: float
    """The bits saved, against losses that are each another fault's. It ranks the suspects."""


@dataclass(frozen=True)
class PatternSearch:
    groups: Sequence[int]
    """The cases that came to each of some answers."""
    all_lost: int
    rate: float
    """The share of all cases that are lost."""
    exited: int
    """The cases that left the step by one exit."""
    lost: int
    """The lost cases that the step could account for."""
    decides: bool
    """Whether the step itself branches or gives the answer."""
    judges: bool
    """Whether it can treat two cases differently for a reason that no recorded value shows."""

    def best(self, columns: StepValues) -> Pattern:
        """Return the conjunction of tests that scores highest, by beam search."""
        among = self._all & self.exited
        conditions = list(columns.conditions(among, among & self.lost))
        beam = [self._scored((), among)]
        best = beam[0]
        for _ in range(_MOST_CONDITIONS):
            longer = (
                self._scored((*pattern.conditions, condition), holds)
                for pattern in beam
                for condition in conditions
                if (holds := pattern.holds & condition.holds) != pattern.holds and holds & self.lost
            )
            beam = nlargest(_BEAM, longer, key=lambda pattern: pattern.score)
            best = max([best, *beam], key=lambda pattern: pattern.score)
        return best

    def _scored(self, conditions: tuple[Predicate, ...], holds: int) -> Pattern:
        size, lost = holds.bit_count(), (holds & self.lost).bit_count()
        origins = {condition.variable.origin for condition in conditions}
        costs = [math.inf]
        # A wrong rule loses nearly every case that it applies to. But if only the step's own output
        # shows which those are, the rule is in the step that uses that output.
        if self.decides or origins - {"own"}:
            costs.append(_EXCEPTION_BITS * (size - lost))
        # Or it loses just some of them. But if an earlier judgement picks those out, that one is wrong.
        if "earlier" not in origins and (self.judges or conditions):
            ways = math.lgamma(size + 2) - math.lgamma(lost + 1) - math.lgamma(size - lost + 1)
            costs.append(ways / math.log(2))
        cost = min(costs) + sum(each.bits + _CONDITION_BITS for each in conditions)
        at_random = -lost * math.log2(self.rate) - (size - lost) * math.log2(1 - self.rate)
        apart = sum((holds & cases).bit_count() * bits for cases, bits in self._listing)
        return Pattern(conditions, holds, self._all & ~holds, at_random - cost, apart - cost)

    @cached_property
    def _all(self) -> int:
        return sum(self.groups)

    @cached_property
    def _listing(self) -> list[tuple[int, float]]:
        """Each group's lost cases, and the bits that it takes to list one with no pattern."""
        return [
            (
                group & self.lost,
                math.log2(group.bit_count() / (group & self.all_lost).bit_count()) + _SECOND_FAULT_BITS,
            )
            for group in self.groups
        ]
