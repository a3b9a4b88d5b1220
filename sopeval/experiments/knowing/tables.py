"""Tables of knowing against doing: what a model says, plans and does on the same tasks."""

import numpy as np
import pandas as pd

from sopeval.analysis.compare import P_VALUE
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
    with_interval,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.core.records import coverage
from sopeval.experiments.measures import PlanRun, Statement, paired_cells, read_measured

_TASK = ["model", "domain", "task_id"]
_RATES = ("says", "plans", "does")
_GAPS = (("says", "does"), ("plans", "does"), ("says", "plans"))
_NAMES = [MODEL, DOMAIN, MODE]
_TASKS = Column("tasks", "tasks", "count")


def _probe_scores(trials: Trials, options: Options) -> pd.DataFrame:
    """Return a row for each task that has both a scored statement and a scored plan."""
    said, planned = Statement.rows(trials), PlanRun.rows(trials)
    named = [
        coverage(expected, sample.measures.tools)
        for expected, sample in zip(said["expected_tools"], read_measured(trials, Statement), strict=True)
    ]
    enough = np.array([share is None or share >= options.threshold - 1e-9 for share in named], dtype=bool)
    said = said.assign(says=said["correct"] & enough)
    clean = [s.status == "ok" and s.measures.first_failure is None for s in read_measured(trials, PlanRun)]
    planned = planned.assign(plan_runs=np.array(clean, dtype=bool))
    # Where the reference path is unknown, a plan can only be held to running cleanly with the right tools.
    loosely = planned["plan_runs"] & (planned["coverage"].fillna(1) == 1)
    planned = planned.assign(plans=planned["strict"].fillna(loosely.astype(float)))
    parts = [(said, ["says"]), (planned, ["plans", "plan_runs"])]
    means = [part[part["status"] != "error"].groupby(_TASK)[names].mean() for part, names in parts]
    return means[0].join(means[1], how="inner").reset_index()


def _groups(trials: Trials, options: Options) -> list[tuple[Row, pd.DataFrame, int]]:
    """Return each model, domain and mode, its complete tasks, and the number that errors left out."""
    if Statement.rows(trials).empty or trials.frame.empty:
        return []
    done = scored(trials.frame, options.threshold)
    done = done.assign(does=done["grounded"].fillna(done["raw"]))
    tasks = _probe_scores(trials, options).merge(done.groupby([*_TASK, "mode"])["does"].mean().reset_index())
    modes = trials.frame[[*_TASK, "mode"]].drop_duplicates()
    tried = Statement.rows(trials)[_TASK].drop_duplicates().merge(modes).merge(tasks, how="left")
    groups = []
    for (model, mode), own in tried.groupby(["model", "mode"]):
        domains = [(str(name), part) for name, part in own.groupby("domain")]
        if len(domains) > 1:
            domains.append((POOLED, own))
        for domain, part in domains:
            complete = part.dropna()
            groups.append(
                ({"model": model, "domain": domain, "mode": mode}, complete, len(part) - len(complete))
            )
    return groups


@table("knowing", applies=Statement.was_run, main=True, order=240)
def knowing(trials: Trials, options: Options) -> Table:
    rows = []
    for names, tasks, left_out in _groups(trials, options):
        row = names | {"tasks": len(tasks), "errors": left_out}
        for name in _RATES:
            row |= rate_cells(name, float(tasks[name].sum()), len(tasks))
        failed = tasks["says"] * (1 - tasks["does"])
        rows.append(row | {"plan_runs": mean(tasks["plan_runs"]), "says_but_fails": mean(failed)})
    columns = [
        *_NAMES,
        _TASKS,
        ERRORS,
        *(column for name in _RATES for column in with_interval(name, name, "rate")),
        Column("plan_runs", "plan runs cleanly", "rate"),
        Column("says_but_fails", "says right, does wrong", "rate"),
    ]
    note = (
        "Says: names the expected tools and the right answer, given the facts. Plans: its plan makes every "
        "call that the SOP requires. Does: grounded TSR. Errors are tasks that lack one of the three."
    )
    return Table("Knowing against doing", columns, rows, [note])


@table("knowing_gaps", applies=Statement.was_run, main=True, order=241)
def knowing_gaps(trials: Trials, options: Options) -> Table:
    rows = []
    for names, tasks, _ in _groups(trials, options):
        if tasks.empty:
            continue
        for first, second in _GAPS:
            gap = paired_cells("gap", (tasks[first] - tasks[second]).to_numpy(dtype=float))
            rows.append(names | {"between": f"{first} - {second}", "tasks": len(tasks)} | gap)
    between = Column("between", "between", "name")
    columns = [*_NAMES, between, _TASKS, *with_interval("gap", "gap", "points"), P_VALUE]
    return Table("Paired gaps", columns, rows, ["Gaps are in points. The p-values are not corrected."])
