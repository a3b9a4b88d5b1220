"""Compare an old run with a new one, task by task, and judge the change for a CI job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from sopeval.analysis import compare as paired
from sopeval.analysis.diagnose.attribution import CAUSE_WORDS
from sopeval.analysis.diagnose.diagnose import diagnose, recorded_sops
from sopeval.analysis.load import Source, load_trials
from sopeval.analysis.outcomes import scored
from sopeval.analysis.run_changes import run_changes
from sopeval.analysis.tables.base import ERRORS, MODE, MODEL, Column, Row, Table, details, with_interval
from sopeval.analysis.trials import Options, Trials
from sopeval.core.errors import UsageError, unknown
from sopeval.core.records import DEFAULT_THRESHOLD

# Each metric's column of a scored frame, and what a run needs in order to have it.
METRICS = {
    "grounded": ("grounded", "Its tasks need expected tools; or use --metric raw."),
    "raw": ("raw", "Its SOP needs an answer; or use --metric compliant."),
    "compliant": ("complied", "Both runs must record compliance, which 0.2.0 did not."),
    "twin": ("both_grounded", "Make both runs with --twins."),
}
_COLUMNS = [
    MODEL,
    MODE,
    paired.PAIRS,
    Column("old_tsr", "old", "rate"),
    Column("new_tsr", "new", "rate"),
    *with_interval("change", "change", "points", ("ci_low", "ci_high")),
    *details(paired.P_VALUE),  # the gate goes by the interval
    Column("gained", "gained", "count"),
    Column("lost", "lost", "count"),
    ERRORS,
]
_ROUNDING = 1e-9
_TASK = ["domain", "task_id"]


@dataclass(frozen=True)
class Gate:
    """The limits that a new run must keep to. `drop` is in points, and `under` is a rate."""

    drop: float | None = None
    under: float | None = None

    def __post_init__(self) -> None:
        if self.drop is not None and not 0 <= self.drop <= 100:
            raise UsageError(f"--fail-if-drop takes points from 0 to 100, such as 5, and not {self.drop}.")
        if self.under is not None and not 0 <= self.under <= 1:
            raise UsageError(f"--fail-under takes a rate from 0 to 1, such as 0.8, and not {self.under}.")

    def judge(self, row: Row) -> tuple[str | None, str | None]:
        """Return a row's `gate` and the reason: passed, failed, unjudged, or None with no limit."""
        if self.drop is None and self.under is None:
            return None, None
        if row["errors"]:
            return "unjudged", f"{row['errors']:,} trials ended in an error. Run again to retry them."
        if not row["pairs"]:
            return "unjudged", "No task has this metric in both runs."
        reasons, points = [], -100 * row["change"]
        if self.drop is not None and points > self.drop + _ROUNDING and row["ci_high"] < 0:
            reasons.append(f"It dropped {points:.1f} points, and --fail-if-drop is {self.drop:g}.")
        if self.under is not None and row["new_tsr"] < self.under - _ROUNDING:
            reasons.append(f"It is at {row['new_tsr']:.1%}, and --fail-under is {self.under:.1%}.")
        return ("failed", " ".join(reasons)) if reasons else ("passed", None)


@dataclass(frozen=True)
class Comparison:
    """Two runs side by side, as `compare` returns them.

    Args:
        table: A row for each mode. Beyond its columns, a row has `gained_tasks`, `lost_tasks`, `lost_at`,
            `gate` and `reason`.
        changes: What differs between the runs, in words.
        warnings: What was left out, and why.

    Example:
        assert sopeval.compare("runs/old", "runs/new", fail_if_drop=5).gate == "passed"
    """

    table: Table
    changes: list[str]
    warnings: list[str]

    @property
    def gate(self) -> str | None:
        """The worst of the rows: "unjudged", "failed" or "passed". None if no limit was given."""
        gates = {row["gate"] for row in self.table.rows}
        return next((gate for gate in ("unjudged", "failed", "passed") if gate in gates), None)


def compare(
    old: Source | Trials,
    new: Source | Trials,
    *,
    metric: str = "grounded",
    fail_if_drop: float | None = None,
    fail_under: float | None = None,
    modes: Sequence[str] = (),
    old_model: str | None = None,
    new_model: str | None = None,
    threshold: float = DEFAULT_THRESHOLD,
) -> Comparison:
    """Compare two runs, paired by domain, task and mode. A task's repeats are averaged.

    Args:
        old: A run folder, a file of trials, or what `load_trials` returned.
        new: The same for the later run.
        metric: "grounded", "raw", "compliant" or "twin".
        fail_if_drop: Fail a mode that drops by more than these points, with an interval that excludes 0.
        fail_under: Fail a mode whose new rate is below this one.
        modes: The modes to compare. By default, all that both runs have.
        old_model: The model to take from `old`. By default, runs of several models are matched by name.
        new_model: The model to take from `new`.
        threshold: The share of its expected tools that an adherent trial calls.

    Example:
        sopeval.compare("runs/old", "runs/new", metric="compliant").table.to_frame()
    """
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    gate, threshold = Gate(fail_if_drop, fail_under), Options(threshold).threshold
    before, after = _load(old, old_model, "old"), _load(new, new_model, "new")
    models = _matched_models(before.frame, after.frame)
    rows = [
        _row(_Side(before, was, mode, metric, threshold), _Side(after, now, mode, metric, threshold))
        for was, now in models
        for mode in sorted(_modes(before, was) & _modes(after, now))
        if not modes or mode in modes
    ]
    if strange := [mode for mode in modes if mode not in {row["mode"] for row in rows}]:
        raise UsageError(f"--mode: {strange[0]!r} is not a mode of both runs. Name one that is.")
    if not rows:
        old_modes, new_modes = (", ".join(sorted(set(run.frame["mode"]))) for run in (before, after))
        raise UsageError(
            f"The runs share no mode: one has {old_modes}, the other {new_modes}. Run one in both."
        )
    warnings = [*before.warnings, *after.warnings]
    for row in rows:
        row["gate"], row["reason"] = gate.judge(row)
    if not _tasks(before.frame) & _tasks(after.frame):
        warnings.append("The runs share no task. Give both the same domain name, tasks and --seed.")
    elif any(not row["pairs"] and not row["errors"] for row in rows):
        warnings.append(f"A mode has no task with {metric} TSR in both runs. {METRICS[metric][1]}")
    if before.frame["scripted"].any() or after.frame["scripted"].any():
        warnings.append("These figures include a scripted executor, which is no model.")
    if fail_if_drop is not None and len(rows) > 2:
        warnings.append(f"Each of these {len(rows)} rows may fail by chance, up to 1 time in 40. Use --mode.")
    note = "Changes are in points, on the tasks of both runs. A task is gained or lost if its mean moved."
    table = Table(f"Change in {metric} TSR", _COLUMNS, rows, [note])
    if modes:  # what differs in the others is of no account
        before, after = (
            replace(run, frame=run.frame[run.frame["mode"].isin(modes)]) for run in (before, after)
        )
    return Comparison(table, list(run_changes(before, after, models)), list(dict.fromkeys(warnings)))


def _load(source: Source | Trials, model: str | None, side: str) -> Trials:
    trials = source if isinstance(source, Trials) else load_trials(source)
    if trials.frame.empty:
        raise UsageError(f"The {side} run holds no trial of an SOP. Name a folder that `sopeval run` wrote.")
    if model is None:
        return trials
    if model not in (known := sorted(set(trials.frame["model"]))):
        raise unknown(f"--{side}-model", model, known)
    return replace(trials, frame=trials.frame[trials.frame["model"] == model])


def _matched_models(old: pd.DataFrame, new: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the pairs of models to compare: each run's only one, or else those of the same name."""
    was, now = sorted(set(old["model"])), sorted(set(new["model"]))
    if len(was) == len(now) == 1:
        return [(was[0], now[0])]
    if shared := [(name, name) for name in was if name in now]:
        return shared
    raise UsageError(
        f"The old run has {', '.join(was)} and the new one {', '.join(now)}. "
        "Choose two with --old-model and --new-model."
    )


def _modes(trials: Trials, model: str) -> set[str]:
    return set(trials.frame.loc[trials.frame["model"] == model, "mode"])


def _tasks(frame: pd.DataFrame) -> set[tuple[str, str]]:
    return set(zip(frame["domain"], frame["task_id"], strict=True))


@dataclass(frozen=True)
class _Side:
    """One run's trials of one model and mode."""

    trials: Trials
    model: str
    mode: str
    metric: str
    threshold: float

    def own(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame[(frame["model"] == self.model) & (frame["mode"] == self.mode)]

    def rows(self) -> pd.DataFrame:
        """Return the rows to pair. For twin TSR, each stands for a task and its twin."""
        rows = self.own(self.trials.frame)
        if self.metric != "twin":
            return rows
        twins, keys = self.own(self.trials.twins), [*_TASK, "repeat"]
        twins = twins.assign(task_id=twins["twin_of"], twin=scored(twins, self.threshold)["grounded"])
        rows = rows.assign(first=scored(rows, self.threshold)["grounded"])
        both = rows.merge(twins[[*keys, "twin", "status"]], on=keys, suffixes=("", "_twin"))
        status = both["status"].mask(both["status_twin"] == "error", "error")
        return both.assign(both_grounded=both["first"] * both["twin"], status=status)


def _row(old: _Side, new: _Side) -> Row:
    column, frames = METRICS[new.metric][0], (old.rows(), new.rows())
    result = paired.compare([paired.Contrast.between(*frames, threshold=new.threshold).pairs(column)])
    means = (scored(frame, new.threshold).groupby(_TASK)[column].mean() for frame in frames)
    was, now = (dict(zip(each.index, each, strict=True)) for each in means)
    moves = {task: now[task] - was[task] for task in sorted(was.keys() & now.keys())}
    gained = [task for task, move in moves.items() if move > _ROUNDING]
    lost = [task for task, move in moves.items() if move < -_ROUNDING]
    shared = _tasks(frames[0]) & _tasks(frames[1])
    return {
        "model": new.model,
        "old_model": old.model,
        "mode": new.mode,
        "metric": new.metric,
        "pairs": result["pairs"],
        "old_tsr": result["baseline_tsr"],
        "new_tsr": result["mode_tsr"],
        "change": result["lift"],
        **{name: result[name] for name in ("ci_low", "ci_high", "p_value")},
        "gained": len(gained),
        "lost": len(lost),
        "errors": sum(int((_among(frame, shared)["status"] == "error").sum()) for frame in frames),
        "gained_tasks": [dict(zip(_TASK, task, strict=True)) for task in gained],
        "lost_tasks": [dict(zip(_TASK, task, strict=True)) for task in lost],
        "lost_at": _lost_at(new, set(lost), {task for task, mean in now.items() if math.isclose(mean, 1)}),
    }


def _among(frame: pd.DataFrame, tasks: set[tuple[str, str]], id_column: str = "task_id") -> pd.DataFrame:
    return frame.loc[[task in tasks for task in zip(frame["domain"], frame[id_column], strict=True)]]


def _lost_at(new: _Side, lost: set[tuple[str, str]], won: set[tuple[str, str]]) -> list[Row]:
    """Return where the new run's trials of the lost tasks went wrong, the commonest first."""
    if not lost:
        return []
    # The tasks that it won show which step the wrong answers have in common.
    rows = _among(new.own(new.trials.frame), lost | won)
    if new.metric == "twin":
        twins = _among(new.own(new.trials.twins), lost | won, "twin_of")
        rows = pd.concat([rows, twins], ignore_index=True)
    rows = rows.assign(regulated=new.metric == "compliant")  # so that `diagnose` goes by this metric
    threshold = 0.0 if new.metric == "raw" else new.threshold
    places: list[Row] = [
        {
            "domain": diagnosis.domain,
            "step": step.step,
            "title": step.title,
            "cause": CAUSE_WORDS[cause.cause],
            "trials": cause.trials,
            "example": f"{cause.examples[0].task_id}: {cause.examples[0].detail}",
        }
        for diagnosis in diagnose(new.trials, rows, recorded_sops(new.trials), threshold, examples=1)
        for step in diagnosis.steps
        for cause in step.causes
    ]
    return sorted(places, key=lambda place: -place["trials"])
