"""Ways to choose one answer among a task's repeats, replayed on the records. Arrays are tasks by repeats."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sopeval.analysis.stats import Floats

Bools = NDArray[np.bool_]
Order = NDArray[np.intp]
_FOLDS = 5
_QUANTILES = (0.25, 0.5, 0.75, 0.9)
_MOST_ORDERS = 16


@dataclass(frozen=True)
class Choice:
    """For each task: the chance that the chosen answer is right, and the tokens spent to choose it."""

    right: Floats
    tokens: Floats


@dataclass(frozen=True)
class Repeats:
    answers: NDArray[np.int64]
    """Equal answers have equal numbers. Where there was none, it is -1."""
    correct: Bools
    tokens: Floats
    turn_tokens: Floats
    turn_confidence: Floats
    """These two have a third axis, of model turns. Confidence is a mean log-probability, or NaN."""

    def majority(self, size: int) -> Choice:
        def choose(order: Order) -> Choice:
            return Choice(self._vote(order, self.answers[:, order] >= 0), self.tokens[:, order].sum(axis=1))

        return self._averaged(size, choose)

    def most_confident(self, size: int) -> Choice:
        """The answer of the trial whose turns have the highest mean confidence."""
        scored = (~np.isnan(self.turn_confidence)).sum(axis=2)
        mean = np.nansum(self.turn_confidence, axis=2) / np.maximum(scored, 1)
        confidence = np.where((self.answers >= 0) & (scored > 0), mean, -np.inf)

        def choose(order: Order) -> Choice:
            best = confidence[:, order] == confidence[:, order].max(axis=1, keepdims=True)
            right = (self.correct[:, order] & best).sum(axis=1) / best.sum(axis=1)
            return Choice(right, self.tokens[:, order].sum(axis=1))

        return self._averaged(size, choose)

    def early_stop(self, size: int) -> Choice:
        """A majority of the trials that were not abandoned. A task's threshold is tuned on other tasks."""
        weakest = np.fmin.reduce(self.turn_confidence, axis=2)
        right, tokens = np.zeros(len(weakest)), np.zeros(len(weakest))
        folds = np.arange(len(weakest)) % _FOLDS
        for held_out in (folds == fold for fold in np.unique(folds)):
            seen = weakest[~held_out][np.isfinite(weakest[~held_out])]
            thresholds = [-np.inf, *(np.quantile(seen, _QUANTILES) if len(seen) else ())]
            best = min(
                (self._stopping(size, threshold) for threshold in thresholds),
                key=lambda choice: (-round(choice.right[~held_out].sum(), 9), choice.tokens[~held_out].sum()),
            )
            right[held_out], tokens[held_out] = best.right[held_out], best.tokens[held_out]
        return Choice(right, tokens)

    def _stopping(self, size: int, threshold: float) -> Choice:
        weak = self.turn_confidence < threshold
        abandoned = weak.any(axis=2)
        reached: Bools = np.cumsum(weak, axis=2) - weak == 0
        kept = ~abandoned & (self.answers >= 0)
        spent = np.where(abandoned, self.turn_tokens.sum(axis=2, where=reached), self.tokens)

        def choose(order: Order) -> Choice:
            voters, tokens, last = kept[:, order], spent[:, order], order[-1]
            # With no other voter, the last trial is let finish, so that there is an answer.
            alone = ~voters[:, :-1].any(axis=1)
            voters[alone, -1], tokens[alone, -1] = self.answers[alone, last] >= 0, self.tokens[alone, last]
            return Choice(self._vote(order, voters), tokens.sum(axis=1))

        return self._averaged(size, choose)

    def _vote(self, order: Order, voters: Bools) -> Floats:
        """A tie earns the mean of the tied answers, which is what a random pick would earn."""
        answers = self.answers[:, order]
        support = ((answers[:, :, None] == answers[:, None, :]) & voters[:, None, :]).sum(axis=2) * voters
        winners = voters & (support == support.max(axis=1, keepdims=True))
        right: Floats = (self.correct[:, order] & winners).sum(axis=1) / np.maximum(winners.sum(axis=1), 1)
        return right

    def _averaged(self, size: int, choose: Callable[[Order], Choice]) -> Choice:
        """Repeats have no order of their own, so each in turn is the first."""
        count = self.answers.shape[1]
        starts = np.unique(np.arange(_MOST_ORDERS) * count // _MOST_ORDERS) if size > 1 else range(count)
        choices = [choose((start + np.arange(size)) % count) for start in starts]
        return Choice(
            np.mean([c.right for c in choices], axis=0), np.mean([c.tokens for c in choices], axis=0)
        )
