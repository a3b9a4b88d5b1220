"""The conditions of Next lines, and their truth: true, false or unknown."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from sopeval.core.values import Json, normalize_name, number, values_equal

Operator = Literal["is", "is not", "is below", "is above", "is at least", "is at most"]
_ORDERS = {
    "is below": operator.lt,
    "is above": operator.gt,
    "is at least": operator.ge,
    "is at most": operator.le,
}


class Unknown(Enum):
    UNKNOWN = "unknown"


UNKNOWN: Final = Unknown.UNKNOWN
"""A value that exists but cannot be known here. It is neither null nor absent."""

Truth = bool | Unknown


@dataclass(frozen=True)
class Comparison:
    name: str
    operator: Operator
    value: str

    @property
    def is_ordering(self) -> bool:
        return self.operator in _ORDERS

    def evaluate(self, facts: Mapping[str, Json]) -> Truth:
        """Test the fact of this name. `facts` is keyed by `normalize_name`, and an absent one fails."""
        if (name := normalize_name(self.name)) not in facts:
            return False
        actual = facts[name]
        if isinstance(actual, Unknown):
            return UNKNOWN
        if not self.is_ordering:
            return values_equal(actual, self.value) == (self.operator == "is")
        left, right = number(actual), number(self.value)
        if left is None or right is None:
            return UNKNOWN if is_dressed_number(actual) else False
        return bool(_ORDERS[self.operator](left, right))


def evaluate(conditions: Sequence[Comparison], facts: Mapping[str, Json]) -> Truth:
    """Return whether all the conditions hold."""
    truths = [test.evaluate(facts) for test in conditions]
    return False if False in truths else UNKNOWN if UNKNOWN in truths else True


def render(conditions: Sequence[Comparison]) -> str:
    """Write conditions as an SOP does."""
    return " and ".join(f"`{test.name}` {test.operator} `{test.value}`" for test in conditions)


def is_dressed_number(value: Json) -> bool:
    """True for text such as `$1,200` or `12 kg`, which has an order but is no plain number."""
    return isinstance(value, str) and number(value) is None and any(map(str.isdigit, value))
