"""How trials fared when their tools were made to fail."""

import json

import pandas as pd

from sopeval.analysis.outcomes import scored
from sopeval.analysis.tables.base import MODE, MODEL, Column, Row, Table, mean, ratio
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Record, Trials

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


def _met(record: Record) -> dict[str, bool | None] | None:
    """Each kind of fault that hit a tool which the task needs, and whether the results came in the end."""
    calls, needed = record["tool_calls"], record.get("expected_tools")
    hit = [
        call
        for call in calls
        if isinstance(call, dict) and call.get("fault") and (needed is None or call["name"] in needed)
    ]
    met: dict[str, bool | None] = {}
    for call in hit:
        kind = str(call["fault"])
        met[kind] = None if kind == _KEEPS_VALUES else met.get(kind, True) and _arrived(record, call["name"])
    return met or None


def _arrived(record: Record, tool: str) -> bool:
    """Whether a tool gave sound results to as many different calls as a faithful executor makes."""

    def sound(calls: list[Record]) -> int:
        own = (call for call in calls if isinstance(call, dict) and call["name"] == tool)
        good = (call for call in own if call.get("ok", True) and call.get("fault") in (None, _KEEPS_VALUES))
        return len({json.dumps(call.get("arguments"), sort_keys=True) for call in good})

    expected = [call for step in record.get("expected_steps") or [] for call in step["tool_calls"]]
    return sound(record["tool_calls"]) >= max(1, sound(expected))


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
