"""Search one step's values for a simple pattern that tells lost cases from won ones.

A pattern is scored by the bits that it saves in listing the lost cases, less the bits that it takes to
state. So a step with many values wins nothing by having more to choose from. Sets of cases are bit masks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest

from sopeval.analysis.diagnose.conditions import Columns, Condition

_EXCEPTION_BITS = 4
# A lost case that a suspect leaves unexplained needs a second fault.
_SECOND_FAULT_BITS = 5
_CONDITION_BITS = 1
_BEAM = 6
_MOST_CONDITIONS = 3


@dataclass(frozen=True)
class Pattern:
    conditions: tuple[Condition, ...]
    holds: int
    rest: int
    """The cases that it is set against."""
    gain: float
    """The bits saved, against losses that fall at random. It says whether there is a pattern at all."""
    score: float
    """The bits saved, against losses that are each another fault's. It ranks the suspects."""


@dataclass(frozen=True)
class Search:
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

    def best(self, columns: Columns) -> Pattern:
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

    def _scored(self, conditions: tuple[Condition, ...], holds: int) -> Pattern:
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
