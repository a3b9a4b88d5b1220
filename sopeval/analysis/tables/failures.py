"""How trials go wrong: by outcome, by the cause of a wrong answer, and by the breach of strict adherence."""

from sopeval.analysis.outcomes import samples
from sopeval.analysis.rows import CAUSES
from sopeval.analysis.tables.base import ERRORS, MODE, MODEL, TRIALS, Column, Table, details, rate_columns
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.sop.conformance import MISSES

_KEYS = ["model", "mode"]


@table("failures", order=40)
def failures(trials: Trials, options: Options) -> Table:
    rows = [
        names
        | sample.counts
        | sample.rate("grounded_tsr", sample["grounded"])
        | sample.rate("ungrounded_rate", sample["ungrounded"])
        | sample.rate("adherent_wrong", sample["adherent"] * (1 - sample["raw"]))
        | sample.rate("not_adherent_wrong", (1 - sample["adherent"]) * (1 - sample["raw"]))
        | sample.rate("no_tool_called", sample["calls"] == 0)
        for names, sample in samples(trials.frame, options.threshold, _KEYS)
    ]
    columns = [
        *(MODEL, MODE, TRIALS, *details(ERRORS)),
        *rate_columns("grounded_tsr", "right, adherent"),
        *rate_columns("ungrounded_rate", "right, not adherent"),
        *rate_columns("adherent_wrong", "wrong, adherent"),
        *rate_columns("not_adherent_wrong", "wrong, not adherent"),
        *rate_columns("no_tool_called", "called no tool"),
    ]
    return Table("Failure modes", columns, rows, ["The first four shares add up to all trials."])


@table("causes", main=True, applies=lambda trials: bool(trials.frame["cause"].notna().any()), order=42)
def causes(trials: Trials, options: Options) -> Table:
    rows = [
        names
        | sample.counts
        | {"failed": int((sample["raw"] == 0).sum())}
        | {cause: int((sample["cause"] == cause).sum()) for cause in CAUSES}
        for names, sample in samples(trials.frame, options.threshold, _KEYS)
    ]
    # Most runs have neither of these, and a column of zeros would only take room.
    absent = {cause for cause in ("failed_call", "unknown") if not any(row[cause] for row in rows)}
    columns = [MODEL, MODE, *details(TRIALS, ERRORS), Column("failed", "not correct", "count")]
    columns += [Column(cause, words, "count", detail=cause in absent) for cause, words in CAUSES.items()]
    notes = [
        "Each trial has the first cause that fits. A defect: a faithful executor fails the task too. "
        "A wrong decision: the model had every tool result that it needed."
    ]
    if "unknown" not in absent:
        notes.append("Unknown: no tool was seen to be skipped, and the record lacks the expected calls.")
    return Table("Causes of failure", columns, rows, notes)


@table("strict", applies=lambda trials: bool(trials.frame["strict"].notna().any()), order=44)
def strict(trials: Trials, options: Options) -> Table:
    rows = []
    for names, sample in samples(trials.frame, options.threshold, _KEYS):
        row = names | sample.counts | sample.rate("strict_adherence", sample["strict"])
        row |= sample.rate("strict_tsr", sample["strict"] * sample["raw"])
        known = row["strict_adherence"] is not None
        rows.append(row | {m: int((sample["strict_miss"] == m).sum()) if known else None for m in MISSES})
    columns = [
        *(MODEL, MODE, TRIALS, *details(ERRORS)),
        *rate_columns("strict_adherence", "strictly adherent", "the records lack the expected calls"),
        *rate_columns("strict_tsr", "and correct"),
        *(Column(miss, words, "count") for miss, words in MISSES.items()),
    ]
    note = "The counts are of trials, each under its first breach. Extra calls and retries are no breach."
    return Table("Strict adherence", columns, rows, [note])
