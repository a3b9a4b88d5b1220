"""Tables that compare each mode with the baseline, task by task."""

from dataclasses import replace

import pandas as pd

from sopeval.analysis.compare import (
    COMPARISON,
    LIFT,
    P_VALUE,
    PAIRS,
    TESTED,
    Contrast,
    Pairs,
    apply_holm,
    compare,
    contrasts,
    has_contrast,
    no_contrast,
)
from sopeval.analysis.outcomes import scored
from sopeval.analysis.stats import lift_interval, new_domain_interval, paired_p_value
from sopeval.analysis.tables.base import (
    BASELINE,
    DOMAIN,
    DOMAIN_MEAN,
    ERRORS,
    MODE,
    MODEL,
    POOLED,
    Column,
    Row,
    Table,
    details,
    with_interval,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.analysis.verdict import by_construction, points, verdict

_MISSING = details(
    ERRORS,
    Column("baseline_errors", "baseline errors", "count"),
    Column("mode_errors", "mode errors", "count"),
    Column("unpaired", "unpaired tasks", "count"),
    Column("lift_min", "least lift", "points"),
    Column("lift_max", "greatest lift", "points"),
)


def _is_expected(trials: Trials) -> bool:
    """True unless the run is an experiment's with one mode. Otherwise the table says what it lacks."""
    return has_contrast(trials) or (not trials.frame.empty and trials.experiments.empty)


@table("lift", main=True, applies=_is_expected, order=20)
def lift(trials: Trials, options: Options) -> Table:
    rows: list[Row] = []
    pooled, means, notes = [], [], []
    for contrast in contrasts(trials, options):
        pairs, domains = contrast.pairs("grounded"), contrast.domains
        by_domain = [_lift_row(contrast, name, [pairs.of(name)], [[name]]) for name in domains]
        apply_holm(by_domain)
        pooled.append(_lift_row(contrast, POOLED, [pairs], [domains]))
        means.append(_lift_row(contrast, DOMAIN_MEAN, pairs.by_domain(), [[name] for name in domains]))
        rows += [*by_domain, pooled[-1], means[-1]]
        notes += _missing_note(pooled[-1])
    apply_holm(pooled)
    apply_holm(means)
    note = f"Lift is in points. {POOLED} pools the tasks, and {DOMAIN_MEAN} averages the domains."
    columns = [MODEL, DOMAIN, MODE, BASELINE, *COMPARISON, *TESTED, *_MISSING]
    return Table("Lift in grounded TSR", columns, rows, [note, *notes] if rows else [no_contrast(options)])


def _lift_row(contrast: Contrast, name: str, groups: list[Pairs], domains: list[list[str]]) -> Row:
    return {"domain": name} | contrast.names | compare(groups) | contrast.missing("grounded", domains)


def _missing_note(row: Row) -> list[str]:
    if not (row["errors"] or row["unpaired"]) or row["lift_min"] is None:
        return []
    return [
        f"{row['model']}: errors {row['baseline_errors']:,} under {row['baseline']}, {row['mode_errors']:,} "
        f"under {row['mode']}; unpaired tasks {row['unpaired']:,}. With any outcomes for those, {POOLED} "
        f"would be {points(row['lift_min'])} to {points(row['lift_max'])}."
    ]


@table("pooling", applies=lambda t: has_contrast(t) and t.frame["domain"].nunique() > 1, order=52)
def pooling(trials: Trials, options: Options) -> Table:
    rows = []
    for contrast in contrasts(trials, options):
        pairs = contrast.pairs("grounded")
        domains = pairs.by_domain()
        lifts = [float(domain.differences.mean()) for domain in domains]
        pooled, mean, new = compare([pairs]), compare(domains, test=False), new_domain_interval(lifts)
        figures = {
            "pooled": (pooled["lift"], pooled["ci_low"], pooled["ci_high"]),
            "domain_mean": (mean["lift"], mean["ci_low"], mean["ci_high"]),
            "new_domains": (mean["lift"], *new) if new else (None, None, None),
        }
        row = contrast.names | {"domains": len(domains)}
        row |= {"better": sum(x > 1e-12 for x in lifts), "worse": sum(x < -1e-12 for x in lifts)}
        for name, values in figures.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        rows.append(row)
    columns = [
        *(MODEL, MODE, BASELINE),
        *(Column(name, name, "count") for name in ("domains", "better", "worse")),
        *with_interval("pooled", "pooled", "points", undefined="no task was scored under both modes"),
        *with_interval("domain_mean", "domain mean", "points"),
        *with_interval("new_domains", "in other domains", "points", undefined="it needs lifts that differ"),
    ]
    note = (
        "Lift in grounded TSR, in points. Large domains dominate the pooled lift. The domain mean's interval "
        "is for these domains; the last is for the mean over others like them."
    )
    return Table("Pooled against domain mean", columns, rows, [note if rows else no_contrast(options)])


@table("thresholds", applies=has_contrast, order=50)
def thresholds(trials: Trials, options: Options) -> Table:
    rows = [
        contrast.names | {"threshold": float(threshold)} | compare([contrast.pairs("grounded")])
        for threshold in options.sweep
        for contrast in contrasts(trials, replace(options, threshold=threshold))
    ]
    rows.sort(key=lambda row: (row["model"], row["mode"]))
    note = "Every row scores the same trials, so none is a further test. At 0, grounded TSR is raw TSR."
    columns = [MODEL, MODE, BASELINE, Column("threshold", "threshold", "name"), *COMPARISON]
    columns += details(P_VALUE)
    return Table("Lift by adherence threshold", columns, rows, [note if rows else no_contrast(options)])


MEASURE = Column("measure", "measure", "name")
FIGURES = [
    PAIRS,
    Column("baseline_rate", "baseline", "rate"),
    Column("mode_rate", "this mode", "rate"),
    *LIFT,
    *details(*with_interval("domain_mean", "domain mean", "points")),
    *TESTED,
]
HOLM_NOTE = "Lift is in points, over the pooled tasks. Holm's correction is over the rows of one measure."


@table("accuracy", applies=has_contrast, order=22)
def accuracy(trials: Trials, options: Options) -> Table:
    rows = tested_rows(contrasts(trials, options), {name: name for name in ("raw", "grounded", "ungrounded")})
    columns = [MODEL, MODE, BASELINE, MEASURE, *FIGURES]
    return Table("Raw and grounded accuracy", columns, rows, [HOLM_NOTE if rows else no_contrast(options)])


@table("adherence", applies=has_contrast, order=24)
def adherence(trials: Trials, options: Options) -> Table:
    rows = tested_rows(contrasts(trials, options), {"adherence": "adherent", "strict": "strict"})
    note = (
        "Strict: every expected call succeeded, with the task's arguments, in an order that the SOP allows."
    )
    notes = [note, HOLM_NOTE, *by_construction(trials.frame)] if rows else [no_contrast(options)]
    return Table("Adherence", [MODEL, MODE, BASELINE, MEASURE, *FIGURES], rows, notes)


def tested_rows(compared: list[Contrast], measures: dict[str, str]) -> list[Row]:
    rows = []
    for contrast in compared:
        for measure, outcome in measures.items():
            pairs = contrast.pairs(outcome)
            row, mean = compare([pairs]), compare(pairs.by_domain(), test=False)
            row |= {"baseline_rate": row.pop("baseline_tsr"), "mode_rate": row.pop("mode_tsr")}
            row |= {"domain_mean": mean["lift"], "domain_mean_low": mean["ci_low"]}
            rows.append(contrast.names | row | {"domain_mean_high": mean["ci_high"], "measure": measure})
    apply_holm(rows, within="measure")
    return rows


_ABLATION_MODES = ["prompt", "chunked", "prompt-meta", "mcp"]
# Each part, as a weighted sum of the modes' grounded success on one task.
_DELIVERY_PARTS = {
    "presentation": {"chunked": 1, "prompt": -1},
    "instructions": {"prompt-meta": 1, "prompt": -1},
    "enforcement": {"mcp": 1, "chunked": -1, "prompt-meta": -1, "prompt": 1},
    "total": {"mcp": 1, "prompt": -1},
}
_DELIVERY_COLUMNS = [
    MODEL,
    Column("part", "part", "name"),
    Column("contrast", "measured as", "text"),
    PAIRS,
    *with_interval("lift", "lift", "points", ("ci_low", "ci_high")),
    Column("p_value", "p", "p"),
]


def _has_ablations(trials: Trials) -> bool:
    return any(set(_ABLATION_MODES) <= set(modes) for _, modes in trials.frame.groupby("model")["mode"])


@table("delivery", applies=_has_ablations, main=True, order=25)
def delivery(trials: Trials, options: Options) -> Table:
    rows = []
    for model, own in scored(trials.frame, options.threshold).groupby("model"):
        means = own.groupby(["domain", "task_id", "mode"])["grounded"].mean().unstack("mode")
        tasks = means.reindex(columns=_ABLATION_MODES).dropna()
        if not tasks.empty:
            rows += [{"model": model, "part": part} | _part(tasks, part) for part in _DELIVERY_PARTS]
    notes = [
        "The three parts add up to the total, on the tasks that have all four modes. Enforcement is the "
        "remainder, so it also holds any interaction of the other two. The p-values are not corrected."
    ]
    lacking = f"The split needs one model's trials of the same tasks under {', '.join(_ABLATION_MODES)}."
    return Table("Parts of the mcp lift", _DELIVERY_COLUMNS, rows, notes if rows else [lacking])


def _part(tasks: pd.DataFrame, part: str) -> Row:
    weights = _DELIVERY_PARTS[part]
    changes = tasks[list(weights)].to_numpy(dtype=float) @ list(weights.values())
    reach = len(weights) / 2  # the largest change on one task; the interval is for changes of at most 1
    low, high = lift_interval([changes / reach])
    terms = (f"{'+' if weight > 0 else '-'} {mode}" for mode, weight in weights.items())
    return {
        "contrast": " ".join(terms).removeprefix("+ "),
        "pairs": len(changes),
        "lift": float(changes.mean()),
        "ci_low": low * reach,
        "ci_high": high * reach,
        "p_value": paired_p_value(changes),
    }


_VERDICT_COLUMNS = [
    MODEL,
    *details(Column("mode", "use", "text"), Column("tasks_needed", "tasks needed", "count")),
    *(Column(name, name, "text") for name in ("headline", "details", "warnings")),
]


# A report that people read opens with the verdict, so it is never one of that report's tables.
@table("verdict", applies=lambda trials: False, order=0)
def verdict_table(trials: Trials, options: Options) -> Table:
    rows = [
        vars(finding) | {"details": " ".join(finding.details), "warnings": " ".join(finding.warnings)}
        for finding in verdict(trials, options).findings
    ]
    return Table("Verdict", _VERDICT_COLUMNS, rows)
