"""The `twins` table: how often a task and its twin are both done right."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from sopeval.analysis.outcomes import scored
from sopeval.analysis.tables.base import (
    DOMAIN,
    ERRORS,
    MODE,
    MODEL,
    POOLED,
    Column,
    Row,
    Table,
    mean,
    rate_cells,
    rate_columns,
    ratio,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.core.files import check
from sopeval.core.records import FloorTrial, Trial, TrialKey
from sopeval.core.store.reader import FLOORS_FILE, read_lines
from sopeval.core.values import canonical

# Whether each floor script succeeded, by run folder, domain, task and mode.
_ScriptScores = Mapping[tuple[Path, str, str, str], dict[str, float]]
_COLUMNS = [
    MODEL,
    DOMAIN,
    MODE,
    Column("pairs", "pairs", "count"),
    ERRORS,
    *rate_columns("twin_tsr", "twin TSR", "no pair has finished, or expected tools are unknown"),
    Column("twin_floor", "floor", "rate", undefined="no floor script was run on the twins"),
    Column("task_tsr", "tasks alone", "rate"),
    Column("twin_only_tsr", "twins alone", "rate", detail=True),
    *rate_columns("same_answer_rate", "same answer", "no pair has an answer to compare"),
]
_DEFINITIONS = (
    "A twin has its task's inputs, other facts behind the tools, and another right answer. Twin TSR: both "
    "are grounded, or compliant where the SOP has no answer. Tasks alone: the same, without the twin."
)


def _answer_hash(trial: Trial) -> str | None:
    """Return a value that equal answers share within one process, or None if no answer was given."""
    return hex(hash(canonical(trial.answer))) if trial.answer else None


def _unanswered_success(trial: Trial | FloorTrial) -> float:
    """Return 1 or 0 for the compliance of a trial whose SOP has no answer, and otherwise NaN."""
    return float(trial.compliant) if trial.correct is None and trial.compliant is not None else math.nan


def _was_asked_for(trials: Trials) -> bool:
    entries = (entry for manifest in trials.manifests.values() for entry in manifest.domains.values())
    return not trials.twins.empty or any(entry.twin_hashes for entry in entries)


@table(
    "twins",
    applies=_was_asked_for,
    derive={"answer_hash": _answer_hash, "unanswered_success": _unanswered_success},
    main=True,
    order=25,
)
def twins(trials: Trials, options: Options) -> Table:
    rows: list[Row] = []
    floors = _script_scores(trials, options.threshold)
    for (model, mode), pairs in twin_pairs(trials, options.threshold).groupby(["model", "mode"]):
        for domain, own in [*pairs.groupby("domain"), (POOLED, pairs)]:
            rows.append({"model": model, "domain": domain, "mode": mode} | _figures(own, floors))
    return Table("Twins", _COLUMNS, rows, [_DEFINITIONS, *_without_twins(trials)])


def twin_pairs(trials: Trials, threshold: float) -> pd.DataFrame:
    """Return a row for each trial whose twin was run too, with the twin's columns ending in `_twin`.

    `both` is 1 if both succeeded, and NaN if that is unknown or either is an error.
    """

    def with_success(frame: pd.DataFrame) -> pd.DataFrame:
        counted = scored(frame, threshold)
        success = counted["unanswered_success"].astype(float).fillna(counted["grounded"])
        return frame.assign(success=success)

    by_original = with_success(trials.twins).rename(columns={"task_id": "twin_id"})
    by_original["task_id"] = by_original["twin_of"].astype(object)
    pairs = with_success(trials.frame).merge(by_original, on=list(TrialKey._fields), suffixes=("", "_twin"))
    return pairs.assign(both=pairs["success"] * pairs["success_twin"])


def _figures(all_pairs: pd.DataFrame, floors: _ScriptScores) -> Row:
    pairs = all_pairs[(all_pairs["status"] != "error") & (all_pairs["status_twin"] != "error")]
    answered = pairs[pairs["correct"].notna() & pairs["unanswered_success"].isna()]
    is_same = answered["answer_hash"].notna() & (answered["answer_hash"] == answered["answer_hash_twin"])
    return {
        "pairs": len(pairs),
        "errors": len(all_pairs) - len(pairs),
        **_rate("twin_tsr", pairs["both"], pairs["task"]),
        "twin_floor": _floor(pairs, floors),
        "task_tsr": mean(pairs["success"]),
        "twin_only_tsr": mean(pairs["success_twin"]),
        **_rate("same_answer_rate", is_same.astype(float), answered["task"]),
    }


def _rate(name: str, hits: "pd.Series[float]", tasks: "pd.Series[int]") -> Row:
    """Return a share of pairs. Its interval takes the task as its unit, so that repeats do not narrow it."""
    share, count = mean(hits), tasks.nunique()
    return rate_cells(name, math.nan if share is None else share * count, count) | {name: share}


def _script_scores(trials: Trials, threshold: float) -> _ScriptScores:
    scores: dict[tuple[Path, str, str, str], dict[str, float]] = {}
    for folder in {Path(source).parent for source in trials.twins["source"]}:
        for line, row in read_lines(path) if (path := folder / FLOORS_FILE).is_file() else ():
            floor = check(row, FloorTrial, f"{path}, line {line}")
            score = _unanswered_success(floor)
            if floor.correct is not None and floor.pa_coverage is not None:
                score = float(floor.correct and floor.pa_coverage >= threshold - 1e-9)
            scores.setdefault((folder, floor.domain, floor.task_id, floor.mode), {})[floor.script] = score
    return scores


def _floor(pairs: pd.DataFrame, floors: _ScriptScores) -> float | None:
    """Return the twin TSR of each domain's best floor script on these pairs, or None if any is unknown."""
    wins = 0.0
    for _, own in pairs.groupby("domain"):
        columns = own[["source_twin", "domain", "task_id", "twin_id", "mode"]].itertuples(index=False)
        runs = [
            [floors.get((Path(source).parent, domain, each, mode), {}) for each in (task, twin)]
            for source, domain, task, twin, mode in columns
        ]
        scripts = {name for one, _ in runs for name in one}
        sums = [sum(one.get(n, math.nan) * other.get(n, math.nan) for one, other in runs) for n in scripts]
        if not sums or any(map(math.isnan, sums)):
            return None
        wins += max(sums)
    return ratio(wins, len(pairs))


def _without_twins(trials: Trials) -> Iterator[str]:
    """Yield a note that counts each domain's tasks with no twin, if there are any."""
    hashes = {
        (name, task): twin
        for manifest in trials.manifests.values()
        for name, entry in manifest.domains.items()
        for task, twin in entry.twin_hashes.items()
    }
    tasks = set(zip(trials.frame["domain"], trials.frame["task_id"], strict=True)) & hashes.keys()
    totals = Counter(name for name, _ in tasks)
    if lacking := Counter(name for name, task in tasks if hashes[name, task] is None):
        counts = ", ".join(f"{count} of {totals[name]} in {name}" for name, count in sorted(lacking.items()))
        yield f"Tasks with no twin are left out: {counts}."
