"""The running sum over many turns: its horizon, its curves, and what a window or a vote changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from sopeval.analysis.stats import lift_interval, paired_p_value, wilson
from sopeval.analysis.tables.base import ERRORS, MODEL, Column, Row, Table, ratio, with_interval
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.experiments.horizon.survival import Bools, Survival, closed_form, turns_right
from sopeval.experiments.measures import (
    CENSORED,
    FORMAT_FAILURES,
    KEYS_PER_TURN,
    PROMPT,
    SAMPLES,
    Rollout,
    Sample,
    counted,
    grouped,
    has,
    rows_of,
    samples_of,
)

Remedy = Literal["window", "votes"]
_PLAIN = {"window": None, "votes": 1}
_LEVELS = (0.95, 0.9, 0.8, 0.5, 0.25, 0.1)
_NAMES = [MODEL, KEYS_PER_TURN, PROMPT]
_REMEDIES = {"window": Column("window", "window", "name"), "votes": Column("votes", "votes", "name")}
_HORIZON = [*with_interval("horizon", "horizon", "count"), Column("more_than", "more than", "count")]
_PREDICTED = Column("predicted_horizon", "predicted", "count")
_TURN_ACCURACY = Column("turn_accuracy", "turn accuracy", "rate")
_STEP_ACCURACY = Column("step_accuracy", "step accuracy", "rate")
_ARITHMETIC = Column("arithmetic_errors", "arithmetic errors", "rate")
_WHAT_HORIZON_IS = (
    "The horizon is the first step at which under half of the samples are still right throughout. "
    "Where that is never reached, it is more than the steps seen."
)


@dataclass(frozen=True)
class _Condition:
    """One model's rollouts in one setting."""

    everything: list[Sample[Rollout]]

    @cached_property
    def names(self) -> Row:
        first = self.everything[0]
        settings = first.measures.model_dump(include={"keys_per_turn", "prompt", *_PLAIN})
        return {"model": first.model} | settings

    @cached_property
    def rollouts(self) -> list[Rollout]:
        return [sample.measures for sample in counted(self.everything)]

    @cached_property
    def right(self) -> list[Bools]:
        return [turns_right(rollout) for rollout in self.rollouts]

    @cached_property
    def survival(self) -> Survival:
        return Survival(self.rollouts)

    @cached_property
    def turn_accuracy(self) -> float | None:
        return ratio(sum(int(right.sum()) for right in self.right), sum(map(len, self.right)))

    def steps(self, turn: int | None) -> int | None:
        if turn is None:
            return None
        return min(turn * int(self.names["keys_per_turn"]), max(r.steps for r in self.rollouts))

    def horizon(self, level: float) -> Row:
        if self.turn_accuracy is None:
            return dict.fromkeys(column.name for column in [*_HORIZON, _PREDICTED])
        turn, (low, high) = self.survival.horizon(level), self.survival.interval(level)
        predicted = closed_form(self.turn_accuracy, level)
        return {
            "horizon": self.steps(turn),
            "horizon_low": self.steps(low),
            "horizon_high": self.steps(high),
            "more_than": None if turn else self.steps(self.survival.longest),
            "predicted_horizon": predicted and predicted * self.names["keys_per_turn"],
        }

    def accuracy(self, turns: slice) -> Row:
        answers = [answer for rollout in self.rollouts for answer in rollout.answers[turns]]
        right, unread = sum(int(right[turns].sum()) for right in self.right), answers.count(None)
        accuracy = ratio(right, len(answers))
        return {
            "turn_accuracy": accuracy,
            "step_accuracy": accuracy and accuracy ** (1 / self.names["keys_per_turn"]),
            "format_failures": ratio(unread, len(answers)),
            "arithmetic_errors": ratio(len(answers) - right - unread, len(answers)),
        }

    def summary(self) -> Row:
        counts = {
            "samples": len(self.rollouts),
            "errors": len(self.everything) - len(self.rollouts),
            "censored": sum(sample.censored for sample in self.everything),
        }
        return self.names | counts | self.horizon(0.5) | self.accuracy(slice(None))

    def by_sample(self) -> dict[object, Bools]:
        return dict(zip((sample.task for sample in counted(self.everything)), self.right, strict=True))


def _conditions(trials: Trials, *varied: Remedy) -> list[_Condition]:
    """The conditions that differ from the plain task in nothing but `varied`."""

    def setting(sample: Sample[Rollout]) -> tuple[str, int, str, int, int]:
        rollout = sample.measures
        return sample.model, rollout.keys_per_turn, rollout.prompt, rollout.votes, rollout.window or 0

    found = map(_Condition, grouped(samples_of(trials, Rollout), setting).values())
    return [c for c in found if all(name in varied or c.names[name] == _PLAIN[name] for name in _PLAIN)]


@table("horizon", applies=has(Rollout), main=True, order=200)
def horizon(trials: Trials, options: Options) -> Table:
    figures = [*_HORIZON, _PREDICTED, _TURN_ACCURACY, _STEP_ACCURACY, FORMAT_FAILURES, _ARITHMETIC]
    note = "Predicted: the horizon if every turn were right, independently, at the mean turn accuracy."
    rows = [condition.summary() for condition in _conditions(trials)]
    return Table("Horizon", [*_NAMES, SAMPLES, ERRORS, CENSORED, *figures], rows, [_WHAT_HORIZON_IS, note])


@table("horizon_levels", applies=has(Rollout), order=201)
def horizon_levels(trials: Trials, options: Options) -> Table:
    rows = [c.names | {"level": level} | c.horizon(level) for c in _conditions(trials) for level in _LEVELS]
    columns = [*_NAMES, Column("level", "task accuracy", "name"), *_HORIZON, _PREDICTED]
    return Table("Horizon at each level of task accuracy", columns, rows)


@table("horizon_curve", applies=has(Rollout), order=202)
def horizon_curve(trials: Trials, options: Options) -> Table:
    rows = [row for condition in _conditions(trials, "window", "votes") for row in _curve(condition)]
    columns = [
        *_NAMES,
        *_REMEDIES.values(),
        Column("turn", "turn", "count"),
        Column("step", "step", "count"),
        SAMPLES,
        _STEP_ACCURACY,
        _TURN_ACCURACY,
        *with_interval("task_accuracy", "task accuracy", "rate"),
        Column("predicted_task_accuracy", "predicted", "rate"),
        FORMAT_FAILURES,
        _ARITHMETIC,
    ]
    note = "Past turn 40, a row's step and turn accuracy are means over the turns since the row before."
    return Table("Accuracy by length", columns, rows, [note])


def _curve(condition: _Condition) -> Iterator[Row]:
    if condition.turn_accuracy is None:
        return
    turns = max(map(len, condition.right))
    accuracy, size = condition.survival.curve(turns)
    turn = 0
    while turn < turns:
        before, turn = turn, min(turns, turn + max(1, turn // 20))
        known = not math.isnan(share := float(accuracy[turn - 1]))
        low, high = wilson(share * size[turn - 1], size[turn - 1]) if known else (None, None)
        yield {
            **condition.names,
            **condition.accuracy(slice(before, turn)),
            "turn": turn,
            "step": condition.steps(turn),
            "samples": sum(len(right) >= turn for right in condition.right),
            "task_accuracy": share if known else None,
            "task_accuracy_low": low,
            "task_accuracy_high": high,
            "predicted_task_accuracy": condition.turn_accuracy**turn,
        }


def _tried(trials: Trials, remedy: Remedy) -> bool:
    return any(m.get(remedy) != _PLAIN[remedy] for m in rows_of(trials, Rollout)["measures"])


@table("window", applies=lambda trials: _tried(trials, "window"), main=True, order=203)
def window(trials: Trials, options: Options) -> Table:
    return _remedy_table("Sliding window", trials, "window", "the whole history, which has no window")


@table("vote", applies=lambda trials: _tried(trials, "votes"), main=True, order=204)
def vote(trials: Trials, options: Options) -> Table:
    return _remedy_table("Majority vote at each turn", trials, "votes", "a single reply")


def _remedy_table(title: str, trials: Trials, remedy: Remedy, baseline: str) -> Table:
    conditions, rows = _conditions(trials, remedy), []
    for condition in conditions:
        alike = [c for c in conditions if c.names | _PLAIN == condition.names | _PLAIN]
        if all(c.names[remedy] == _PLAIN[remedy] for c in alike):
            continue
        plain = next((c for c in alike if c.names[remedy] == _PLAIN[remedy] and c is not condition), None)
        tokens = sum(sample.tokens for sample in counted(condition.everything))
        per_turn = None if math.isnan(tokens) else ratio(tokens, sum(map(len, condition.right)))
        rows.append(condition.summary() | _gain(condition, plain) | {"tokens_per_turn": per_turn})
    columns = [
        *_NAMES,
        _REMEDIES[remedy],
        SAMPLES,
        ERRORS,
        CENSORED,
        *_HORIZON,
        _TURN_ACCURACY,
        *with_interval("gain", "gain", "points"),
        Column("p_value", "p", "p"),
        FORMAT_FAILURES,
        Column("tokens_per_turn", "tokens a turn", "number"),
    ]
    note = f"Gain: points of turn accuracy over {baseline}, on the same samples and turns."
    return Table(title, columns, rows, [note])


def _gain(condition: _Condition, plain: _Condition | None) -> Row:
    before, changes = plain.by_sample() if plain else {}, []
    for task, right in condition.by_sample().items():
        if shared := min(len(right), len(before.get(task, ()))):
            changes.append(right[:shared].mean() - before[task][:shared].mean())
    if not changes:
        return dict.fromkeys(["gain", "gain_low", "gain_high", "p_value"])
    paired = np.array(changes)
    low, high = lift_interval([paired])
    return {
        "gain": float(paired.mean()),
        "gain_low": low,
        "gain_high": high,
        "p_value": paired_p_value(paired),
    }
