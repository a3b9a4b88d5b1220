"""The conditions of Next lines and rules, and their truth: true, false or unknown."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from enum import Enum
from functools import cached_property
from typing import Any, Final, Literal, NamedTuple

from sopeval.core.values import Json, normalize_name, number, structure, to_text, values_equal

ORDERS = {
    "is below": operator.lt,
    "is above": operator.gt,
    "is at least": operator.ge,
    "is at most": operator.le,
}
SIGNS = {"negative": operator.lt, "zero": operator.eq, "positive": operator.gt}
"""What these words say of a number."""
OPPOSITES = {
    "is not": "is",
    "is not one of": "is one of",
    "does not contain": "contains",
    "is not missing": "is missing",
    "is not empty": "is empty",
    "did not fail": "failed",
}
_MOMENT = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?P<clock>[T ].+)?|(?P<time>[0-9]{2}:[0-9:.]+)")


class Unknown(Enum):
    UNKNOWN = "unknown"


UNKNOWN: Final = Unknown.UNKNOWN
"""A value that exists but cannot be known here. It is neither null nor absent."""

Truth = bool | Unknown
Values = Mapping[str, Json]
"""Facts, keyed by `normalize_name`."""


class Operand(NamedTuple):
    text: str
    kind: Literal["literal", "name", "word"] = "literal"
    """A `word` is the input or argument of that name if there is one, and else a literal."""

    def is_named_in(self, facts: Values) -> bool:
        return self.kind == "name" or (self.kind == "word" and normalize_name(self.text) in facts)


@dataclass(frozen=True)
class Comparison:
    name: str
    operator: str
    operands: tuple[Operand, ...]

    @property
    def value(self) -> str:
        """The first operand as it is written, if there is one."""
        return self.operands[0].text if self.operands else ""

    @cached_property
    def names(self) -> list[str]:
        """The name that is tested, and each operand that can only be a name."""
        return [self.name, *(operand.text for operand in self.operands if operand.kind == "name")]

    @cached_property
    def is_ordering(self) -> bool:
        return self.operator in ORDERS

    @cached_property
    def tests_failure(self) -> bool:
        """True if `name` is a tool, and the test is whether its latest call failed."""
        return self.operator in ("failed", "did not fail")

    @cached_property
    def tests_absence(self) -> bool:
        return OPPOSITES.get(self.operator, self.operator) in ("is missing", "is empty")

    def evaluate(self, facts: Values) -> Truth:
        """Return the test's truth. On a fact that is absent, only `is missing` and `is empty` hold."""
        test = OPPOSITES.get(self.operator, self.operator)
        name = failure_of(self.name) if self.tests_failure else normalize_name(self.name)
        is_absent, values = name not in facts, []
        for operand in self.operands:
            # A word that spells the tested value is a label, even beside a fact of that name.
            if operand.is_named_in(facts) and not (
                operand.kind == "word" and _is_label(operand, facts, name)
            ):
                is_absent |= (key := normalize_name(operand.text)) not in facts
                values.append(facts.get(key))
            else:
                values.append(operand.text)
        if is_absent and test not in ("is missing", "is empty"):
            return False
        if (actual := facts.get(name)) is UNKNOWN or UNKNOWN in values:
            return UNKNOWN
        if self.is_ordering:
            if pair := _comparable(actual, values[0]):
                return bool(ORDERS[test](*pair))
            return UNKNOWN if all(re.search(r"\d", _scalar(each)) for each in (actual, values[0])) else False
        return _holds(test, actual, values) == (test == self.operator)

    def values(self, facts: Values) -> list[Json]:
        return [facts.get(normalize_name(o.text)) if o.is_named_in(facts) else o.text for o in self.operands]


@dataclass(frozen=True)
class AnyOf:
    options: tuple["Conditions", ...]


Conditions = tuple[Comparison | AnyOf, ...]
"""Parts that must all hold."""


def evaluate(conditions: Conditions, facts: Values) -> Truth:
    return combine(conditions, lambda test: test.evaluate(facts))


def combine(conditions: Conditions, truth_of: Callable[[Comparison], Truth]) -> Truth:
    """Return the truth of conditions from that of their tests, stopping at the first part that is false."""
    truth: Truth = True
    for part in conditions:
        if isinstance(part, Comparison):
            holds = truth_of(part)
        else:
            options = [combine(option, truth_of) for option in part.options]
            holds = True in options or (UNKNOWN in options and UNKNOWN)
        if holds is False:
            return False
        truth = truth if holds is True else UNKNOWN
    return truth


def comparisons(conditions: Conditions) -> Iterator[Comparison]:
    """Yield every comparison, however deeply it is bracketed."""
    for part in conditions:
        if isinstance(part, Comparison):
            yield part
        else:
            yield from (test for option in part.options for test in comparisons(option))


def render(conditions: Conditions) -> str:
    """Write conditions as an SOP does."""

    def written(part: Comparison | AnyOf) -> str:
        if isinstance(part, Comparison):
            operands = ", ".join(f"`{operand.text}`" for operand in part.operands)
            return f"`{part.name}` {part.operator} {operands}".rstrip()
        either = " or ".join(map(render, part.options))
        return f"({either})" if len(conditions) > 1 else either

    return " and ".join(map(written, conditions))


def failure_of(tool: str) -> str:
    """Return the name of the fact that says whether a tool's latest call failed."""
    return normalize_name(f"{tool} failed")


def is_dressed_number(value: Json) -> bool:
    """True for text such as `$1,200` or `12 kg`, which has an order but is no plain number or ISO date."""
    return isinstance(value, str) and ordinal(value) is None and any(map(str.isdigit, value))


def ordinal(value: Json) -> Any:
    """Return the number, or the ISO date or time, that a value spells. A time with no zone is in UTC."""
    if not (isinstance(value, str) and (match := _MOMENT.fullmatch(value.strip()))):
        return number(value)
    with suppress(ValueError):
        if match["time"] or not match["clock"]:
            return (time if match["time"] else date).fromisoformat(match[0])
        moment = datetime.fromisoformat(match[0])
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def as_list(value: Json) -> list[Json] | None:
    """Return a list, or the list that text spells. None for anything else."""
    listed = structure(value) if isinstance(value, str) else value
    return listed if isinstance(listed, list) else None


def _comparable(*values: Json) -> Sequence[Any]:
    """Return two values in a form that can be ordered, or nothing. Against a date, a moment is its day."""
    if type(values[0]) is type(values[1]) is int:
        return values
    pair = [ordinal(value) for value in values]
    if {type(each) for each in pair} == {date, datetime}:
        return [each.date() if isinstance(each, datetime) else each for each in pair]
    return pair if pair[0] is not None and type(pair[0]) is type(pair[1]) else ()


def _scalar(value: Json) -> str:
    return "" if isinstance(value, list | dict) else to_text(value)


def _is_label(word: Operand, facts: Values, tested: str) -> bool:
    actual = facts.get(tested)
    return any(
        isinstance(item, str) and values_equal(item, word.text) for item in as_list(actual) or [actual]
    )


def _is(actual: Json, value: Json) -> bool:
    if isinstance(value, str) and (sign := SIGNS.get(value)) and (amount := number(actual)) is not None:
        return bool(sign(amount, 0))
    return values_equal(actual, value)


def _holds(test: str, actual: Json, values: list[Json]) -> bool:
    if test == "is":
        return _is(actual, values[0])
    if test == "is one of":
        return any(_is(actual, item) for value in values for item in as_list(value) or [value])
    if test == "contains":
        if (items := list(actual) if isinstance(actual, dict) else as_list(actual)) is not None:
            return any(values_equal(item, values[0]) for item in items)
        return actual is not None and to_text(values[0]).casefold() in to_text(actual).casefold()
    if test == "failed":
        return values_equal(actual, True)
    is_missing = actual is None or (isinstance(actual, str) and not actual.strip())
    return is_missing or (test == "is empty" and (as_list(actual) == [] or actual == {}))
