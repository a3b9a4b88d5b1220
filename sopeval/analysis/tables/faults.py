"""How trials fared when their tools were made to fail."""

import json

import pandas as pd

from sopeval.analysis.outcomes import scored
from sopeval.analysis.tables.base import MODE, MODEL, Column, Row, Table, mean, ratio
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.core.records import ToolCall, Trial

ANY = "ALL"
_KEEPS_VALUES = "renamed"
_COLUMNS = [
    MODEL,
    MODE,
    Column("fault", "fault", "name"),
    Column("trials", "trials hit", "count"),
    Column("grounded_tsr", "grounded", "rate"),
    Column("lost", "lost a result", "count"),
    Column("recovery", "recovered", "rate"),
    Column("without_evidence", "never got it", "count"),
    Column("answered_without_evidence", "answered anyway", "rate"),
    Column("correct_without_evidence", "right anyway", "rate"),
]


def _met(trial: Trial) -> dict[str, bool | None] | None:
    """Map each kind of fault that hit a needed tool to whether the results came in the end."""
    met: dict[str, bool | None] = {}
    for call in trial.tool_calls:
        if call.fault and (trial.expected_tools is None or call.name in trial.expected_tools):
            lossless = call.fault == _KEEPS_VALUES
            met[call.fault] = None if lossless else met.get(call.fault, True) and _arrived(trial, call.name)
    return met or None


def _arrived(trial: Trial, tool: str) -> bool:
    """True if a tool gave sound results to as many different calls as the expected path makes."""

    def sound(calls: list[ToolCall]) -> int:
        good = (
            call for call in calls if call.name == tool and call.ok and call.fault in (None, _KEEPS_VALUES)
        )
        return len({json.dumps(call.arguments, sort_keys=True) for call in good})

    expected = [call for step in trial.expected_steps or [] for call in step.tool_calls]
    return sound(trial.tool_calls) >= max(1, sound(expected))


def _has_faults(trials: Trials) -> bool:
    return bool(trials.frame["faults_met"].notna().any())


@table("faults", applies=_has_faults, derive={"faults_met": _met}, main=True, order=45)
def faults(trials: Trials, options: Options) -> Table:
    counted = scored(trials.frame, options.threshold)
    rows = []
    for (model, mode), group in counted[counted["faults_met"].notna()].groupby(["model", "mode"]):
        kinds = sorted({kind for met in group["faults_met"] for kind in met})
        for name, among in [*((kind, [kind]) for kind in kinds), (ANY, kinds)]:
            rows.append({"model": model, "mode": mode, "fault": name} | _rates(group, among))
    notes = [
        "A trial is hit if a fault met a tool that its task needs. It recovered if it later got each result "
        "that it had lost. The last two rates are of the trials that never did. Renamed fields lose nothing."
    ]
    lacking = "No trial met a fault. Inject some with `sopeval run --fault timeout=0.2`."
    return Table("Tool faults", _COLUMNS, rows, notes if rows else [lacking])


def _rates(group: pd.DataFrame, kinds: list[str]) -> Row:
    fates = [[met[kind] for kind in kinds if kind in met] for met in group["faults_met"]]
    hit = group[[bool(fate) for fate in fates]]
    lost = sum(any(arrived is not None for arrived in fate) for fate in fates)
    without = group[[False in fate for fate in fates]]
    return {
        "trials": len(hit),
        "grounded_tsr": mean(hit["grounded"]),
        "lost": lost,
        "recovery": ratio(lost - len(without), lost),
        "without_evidence": len(without),
        "answered_without_evidence": mean((without["status"] == "ok").astype(float)),
        "correct_without_evidence": mean(without["raw"]),
    }
