"""The table of SOP-Bench's own metrics, to compare with its published figures."""

from functools import lru_cache

import numpy as np

from sopeval.analysis.outcomes import TrialGroup, samples
from sopeval.analysis.scoring import has_answers
from sopeval.analysis.tables.base import (
    DOMAIN,
    ERRORS,
    MODE,
    MODEL,
    POOLED,
    TRIALS,
    Row,
    Table,
    details,
    rate_columns,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.core.records import Trial
from sopeval.core.values import to_text

_NOTHING = frozenset({"", "none", "null", "na", "n/a", "nan", "unknown"})
# Where SOP-Bench's agent would raise. To it, running out of turns is a completed task.
_NOT_COMPLETED = ["context_overflow", "timeout"]
_COLUMNS = [
    *(MODEL, DOMAIN, MODE, *details(TRIALS, ERRORS)),
    *rate_columns("raw_tsr", "TSR"),
    *rate_columns("lenient_tsr", "lenient TSR", "the records lack `expected` or `answer`"),
    *rate_columns("completion_rate", "completion rate"),
    *rate_columns("conditional_tsr", "TSR if completed", "no trial was completed"),
    *rate_columns("tool_accuracy", "tool accuracy", "no call was made, or its result is not recorded"),
]


def _lenient(trial: Trial) -> float:
    if trial.correct:
        return 1.0
    if not has_answers(trial):
        return np.nan
    answer, expected = trial.answer or {}, trial.expected
    return float(all(_overlap(to_text(answer.get(name)), to_text(value)) for name, value in expected.items()))


@lru_cache(maxsize=4096)
def _overlap(given: str, wanted: str) -> bool:
    a, b = (text.lower().replace("_", " ").replace("-", " ").strip() for text in (given, wanted))
    if a in _NOTHING or b in _NOTHING:
        return a in _NOTHING and b in _NOTHING
    return a in b or b in a


@table("sop-bench", derive={"lenient": _lenient}, order=70)
def sop_bench(trials: Trials, options: Options) -> Table:
    rows = [
        {"domain": POOLED} | names | _metrics(sample)
        for keys in (["model", "domain", "mode"], ["model", "mode"])
        for names, sample in samples(trials.frame, options.threshold, keys)
    ]
    rows.sort(key=lambda row: row["model"])
    notes = [
        "Lenient TSR matches as SOP-Bench does, where either text may contain the other: it takes "
        "`unresolved` for `resolved`. Use it only to compare with published figures.",
        "Completed: no context overflow or timeout. Tool accuracy: calls that did not fail.",
    ]
    return Table("SOP-Bench's metrics", _COLUMNS, rows, notes)


def _metrics(sample: TrialGroup) -> Row:
    completed = ~np.isin(sample["status"], _NOT_COMPLETED)
    return (
        sample.counts
        | sample.rate("raw_tsr", sample["raw"])
        | sample.rate("lenient_tsr", sample["lenient"])
        | sample.rate("completion_rate", completed)
        | sample.rate("conditional_tsr", sample["raw"] * completed, among=completed)
        | sample.rate("tool_accuracy", sample["calls"] - sample["failed_calls"], among=sample["calls"])
    )
