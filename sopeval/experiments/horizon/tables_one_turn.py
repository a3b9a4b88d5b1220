"""Tables of the one-turn experiments: the search for the longest sum, and self-conditioning."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sopeval.analysis.compare import P_VALUE
from sopeval.analysis.stats import ALPHA, lift_interval, paired_p_value
from sopeval.analysis.tables.base import MODEL, Column, Row, Table, rate_cells, ratio, with_interval
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.experiments.measures import (
    FORMAT_FAILURES,
    KEYS_PER_TURN,
    PROMPT,
    SAMPLE_COUNTS,
    SAMPLES,
    Continuation,
    Measured,
    SingleTurn,
    grouped,
    has_trials_of,
    read_measured,
    sample_counts,
    uncensored,
    without_errors,
)

PASS_MARK = 0.8


@dataclass(frozen=True)
class Probe:
    """One model's single-turn trials at one number of keys."""

    keys: int
    samples: list[Measured[SingleTurn]]

    @property
    def scored(self) -> list[Measured[SingleTurn]]:
        return uncensored(self.samples)

    @property
    def right(self) -> int:
        return sum(sample.measures.answer == sample.measures.total for sample in self.scored)

    @property
    def passed(self) -> bool:
        return bool(self.scored) and self.right >= PASS_MARK * len(self.scored) - 1e-9


def probes_of(samples: Sequence[Measured[SingleTurn]]) -> list[Probe]:
    """Return one model's probes, shortest first."""
    return [Probe(keys, group) for (keys,), group in grouped(samples, lambda s: (s.measures.keys,)).items()]


def bracket(probes: Sequence[Probe]) -> tuple[int, Probe | None]:
    """Return the most keys passed before the first failed probe, and that probe."""
    passed = 0
    for probe in probes:
        if probe.passed:
            passed = probe.keys
        elif without_errors(probe.samples):
            return passed, probe
    return passed, None


def next_probe(probes: Sequence[Probe], most_keys: int) -> int | None:
    """Return the number of keys to try next, or None when done. Double until a failure, then bisect."""
    passed, failed = bracket(probes)
    keys = min(max(1, 2 * passed), most_keys) if failed is None else (passed + failed.keys) // 2
    return keys if keys > passed else None


def _searches(trials: Trials) -> list[tuple[Row, list[Probe]]]:
    groups = grouped(read_measured(trials, SingleTurn), lambda sample: (sample.model, sample.measures.prompt))
    return [
        ({"model": model, "prompt": prompt}, probes_of(group)) for (model, prompt), group in groups.items()
    ]


@table("single_turn", applies=has_trials_of(SingleTurn), main=True, order=220)
def single_turn(trials: Trials, options: Options) -> Table:
    rows = []
    for names, probes in _searches(trials):
        passed, failed = bracket(probes)
        if next_probe(probes, probes[-1].samples[0].measures.most_keys):
            limit = "the search is unfinished"
        elif failed is None:
            limit = "held at every length tried"
        else:
            limit = "accuracy fell" if failed.scored else "the context window filled"
        longest = passed if passed or (failed and failed.scored) else None
        rows.append(names | {"longest": longest, "limit": limit, "probes": len(probes)})
    columns = [
        MODEL,
        PROMPT,
        Column("longest", "most keys", "count"),
        Column("limit", "ended by", "text"),
        Column("probes", "probes", "count"),
    ]
    note = (
        f"The most keys summed with at least {PASS_MARK:.0%} accuracy. "
        "It is only a lower bound unless accuracy fell."
    )
    return Table("Longest task in a single turn", columns, rows, [note])


@table("single_turn_probes", applies=has_trials_of(SingleTurn), main=True, order=221)
def single_turn_probes(trials: Trials, options: Options) -> Table:
    rows = [names | _probe_row(probe) for names, probes in _searches(trials) for probe in probes]
    accuracy = with_interval("accuracy", "accuracy", "rate")
    columns = [MODEL, PROMPT, Column("keys", "keys", "name"), *SAMPLE_COUNTS, *accuracy]
    return Table("Probes of the single-turn search", [*columns, FORMAT_FAILURES], rows)


def _probe_row(probe: Probe) -> Row:
    scored = probe.scored
    return {
        "keys": probe.keys,
        **sample_counts(probe.samples, len(scored)),
        **rate_cells("accuracy", probe.right, len(scored)),
        "format_failures": ratio(sum(sample.measures.answer is None for sample in scored), len(scored)),
    }


_NAMES = [MODEL, KEYS_PER_TURN, PROMPT, Column("turn", "turn", "name")]


def _setting(sample: Measured[Continuation]) -> tuple[str, int, str, int]:
    return sample.model, sample.measures.keys_per_turn, sample.measures.prompt, sample.measures.turn


def _names(sample: Measured[Continuation]) -> Row:
    return dict(zip((column.name for column in _NAMES), _setting(sample), strict=True))


def _continued(turn: Continuation) -> bool:
    """True if the answer adds to the last total shown."""
    return turn.answer == turn.shown_total + turn.added


def _repaired(turn: Continuation) -> bool:
    """True if the answer is the true sum although the history ended on a wrong one."""
    return turn.answer == turn.true_total + turn.added and not _continued(turn)


@table("self_conditioning", applies=has_trials_of(Continuation), main=True, order=210)
def self_conditioning(trials: Trials, options: Options) -> Table:
    rows = []
    samples = read_measured(trials, Continuation)
    for (*_, turn, rate), group in grouped(samples, lambda s: (*_setting(s), s.measures.error_rate)).items():
        turns = [sample.measures for sample in uncensored(group)]
        rows.append(
            {
                **_names(group[0]),
                "error_rate": rate,
                **sample_counts(group, len(turns)),
                "realised_rate": ratio(sum(t.errors_shown for t in turns), len(turns) * (turn - 1)),
                **rate_cells("turn_accuracy", sum(map(_continued, turns)), len(turns)),
                "repaired": ratio(sum(map(_repaired, turns)), len(turns)),
                "format_failures": ratio(sum(t.answer is None for t in turns), len(turns)),
            }
        )
    columns = [
        *_NAMES,
        Column("error_rate", "error rate", "name"),
        Column("realised_rate", "realised", "rate"),
        *SAMPLE_COUNTS,
        *with_interval("turn_accuracy", "turn accuracy", "rate"),
        Column("repaired", "repaired", "rate"),
        FORMAT_FAILURES,
    ]
    note = (
        "A right turn adds to the last total shown; a repaired one gives the true sum instead. "
        "Turn 1 has no history, so its gap to the clean history is the cost of a long context alone."
    )
    return Table("Accuracy after a history with errors", columns, rows, [note])


@table("self_conditioning_trend", applies=has_trials_of(Continuation), main=True, order=211)
def self_conditioning_trend(trials: Trials, options: Options) -> Table:
    groups = grouped(read_measured(trials, Continuation), _setting)
    rows = [_names(group[0]) | _trend(group) for (*_, turn), group in groups.items() if turn > 1]
    columns = [
        *_NAMES,
        SAMPLES,
        *with_interval("slope", "slope", "points"),
        P_VALUE,
        Column("finding", "finding", "text"),
    ]
    note = (
        "Slope: the change in accuracy from a clean history to a wholly wrong one, fitted within each "
        "sample. A repair counts as right here, so that mending the history is not taken for erring."
    )
    return Table("Self-conditioning", columns, rows, [note])


def _trend(samples: list[Measured[Continuation]]) -> Row:
    """Return the mean of each sample's least-squares slope of accuracy on error rate, and its test."""
    outcomes = defaultdict(list)
    for sample in uncensored(samples):
        turn = sample.measures
        outcomes[sample.task].append((turn.error_rate, _continued(turn) or _repaired(turn)))
    fits = [np.array(points, dtype=float).T for points in outcomes.values() if len(points) > 1]
    weights = [(x - x.mean()) / ((x - x.mean()) ** 2).sum() for x, _ in fits]
    slopes = np.array([weight @ (y - y.mean()) for weight, (_, y) in zip(weights, fits, strict=True)])
    if len(slopes) < 2:
        unknown = dict.fromkeys(["slope", "slope_low", "slope_high", "p_value"])
        return unknown | {"samples": len(slopes), "finding": "too few samples or rates"}
    steepest = max(float(np.abs(weight).sum()) / 2 for weight in weights)
    low, high = (steepest * bound for bound in lift_interval([slopes / steepest]))
    slope, p_value = float(slopes.mean()), paired_p_value(slopes)
    finding = "self-conditioning" if slope < 0 and p_value < ALPHA else "no self-conditioning shown"
    if not any(y.any() for _, y in fits):
        finding = "cannot tell: never right"
    figures = {"slope": slope, "slope_low": low, "slope_high": high, "p_value": p_value}
    return figures | {"samples": len(slopes), "finding": finding}
