"""Turn accuracy, task accuracy and the horizon of a set of rollouts."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from sopeval.analysis.stats import Floats
from sopeval.experiments.measures import Rollout

Bools = NDArray[np.bool_]
Bounds = tuple[int | None, int | None]
_RESAMPLES = 1000
_FEWEST_FOR_AN_INTERVAL = 6  # with fewer, not even their whole range holds the median 95% of the time
_TIE = 1e-9  # 5/10 reached as a product of fractions is not below a half


def turns_right(rollout: Rollout) -> Bools:
    """Return whether each turn was right.

    A turn is judged from the model's own last readable total, so one slip costs one turn.
    """
    right, base = [], 0
    for added, answer in zip(rollout.added, rollout.answers, strict=False):
        right.append(answer == base + added)
        base = base if answer is None else answer
    return np.array(right, dtype=bool)


def turns_held(rollout: Rollout) -> int:
    """Return the number of turns before the first wrong total. A later recovery does not count."""
    pairs = zip(accumulate(rollout.added), rollout.answers, strict=False)
    return next((n for n, (total, answer) in enumerate(pairs) if answer != total), len(rollout.answers))


def closed_form(accuracy: float, level: float) -> int | None:
    """Return the first t at which accuracy ** t is below `level`, or None if there is none."""
    if accuracy <= 0:
        return 1
    return None if accuracy >= 1 else math.floor(math.log(level) / math.log(accuracy) + _TIE) + 1


class Survival:
    """The Kaplan-Meier estimate of task accuracy: a censored rollout counts for as long as it ran.

    With none censored, it is the plain share of rollouts that are still right.
    """

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        held = np.array([turns_held(rollout) for rollout in rollouts])
        self._failed = held < np.array([len(rollout.answers) for rollout in rollouts])
        self._last = held + self._failed  # the last turn at which a rollout was seen and could fail
        self.longest = int(self._last.max())

    def curve(self, turns: int) -> tuple[Floats, Floats]:
        """Return task accuracy at each turn (NaN if unknown), and its effective sample size."""
        accuracy, at_risk, failures = self._estimate(np.ones(len(self._last)))
        size = np.divide(at_risk, np.concatenate([[1], accuracy[:-1]]))
        beyond = 0.0 if len(failures) and failures[-1] == at_risk[-1] else np.nan
        padding = (0, turns - len(accuracy))
        size = np.pad(size, padding, constant_values=size[-1] if len(size) else 0)
        return np.pad(accuracy, padding, constant_values=beyond), size

    def horizon(self, level: float) -> int | None:
        """Return the first turn at which task accuracy is below `level`, or None if there is none."""
        return self._first_below(level, np.ones(len(self._last)))

    def interval(self, level: float) -> Bounds:
        """Return the horizon's 95% bootstrap interval. A bound past the last turn is None."""
        if (size := len(self._last)) < _FEWEST_FOR_AN_INTERVAL:
            return None, None
        rng = np.random.default_rng(0)
        draws = (np.bincount(rng.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES))
        turns = sorted(self._first_below(level, counts.astype(float)) or math.inf for counts in draws)
        low, high = turns[_RESAMPLES // 40], turns[-1 - _RESAMPLES // 40]
        return None if low == math.inf else int(low), None if high == math.inf else int(high)

    def _first_below(self, level: float, weights: Floats) -> int | None:
        below = np.flatnonzero(self._estimate(weights)[0] < level - _TIE)
        return int(below[0]) + 1 if len(below) else None

    def _estimate(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """Return task accuracy, the rollouts at risk and the failures, at each turn."""
        failures = np.bincount(self._last, weights * self._failed)[1:].astype(float)
        at_risk = np.cumsum(np.bincount(self._last, weights)[::-1])[::-1][1:].astype(float)
        return np.cumprod(1 - failures / np.maximum(at_risk, 1)), at_risk, failures
