"""What a mode gains over the baseline: by domain, pooled against averaged, and by threshold."""

from dataclasses import replace

from sopeval.analysis.compare import (
    BASELINE_TSR,
    LIFT,
    MODE_TSR,
    P_HOLM,
    P_VALUE,
    PAIRS,
    apply_holm,
    compare,
    contrasts,
    has_contrast,
    no_contrast,
)
from sopeval.analysis.stats import new_domain_interval
from sopeval.analysis.tables.base import (
    BASELINE,
    DOMAIN,
    DOMAIN_MEAN,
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
from sopeval.analysis.verdict import points

_COMPARISON = [PAIRS, BASELINE_TSR, MODE_TSR, *LIFT]
_MISSING = details(
    Column("errors", "errors", "count"),
    Column("baseline_errors", "baseline errors", "count"),
    Column("mode_errors", "mode errors", "count"),
    Column("unpaired", "unpaired tasks", "count"),
    Column("lift_min", "least lift", "points"),
    Column("lift_max", "greatest lift", "points"),
)


def _is_expected(trials: Trials) -> bool:
    """With one mode the table says what it lacks, unless the run is another experiment's."""
    return has_contrast(trials) or (not trials.frame.empty and trials.experiments.empty)


@table("lift", main=True, applies=_is_expected, order=20)
def lift(trials: Trials, options: Options) -> Table:
    rows: list[Row] = []
    pooled, means, notes = [], [], []
    for contrast in contrasts(trials, options):
        pairs, domains = contrast.pairs("grounded"), contrast.domains
        by_domain = [
            {"domain": name}
            | contrast.names
            | compare([pairs.of(name)])
            | contrast.missing("grounded", [[name]])
            for name in domains
        ]
        apply_holm(by_domain)
        pooled.append({"domain": POOLED} | contrast.names | compare([pairs]))
        pooled[-1] |= contrast.missing("grounded", [domains])
        means.append({"domain": DOMAIN_MEAN} | contrast.names | compare(pairs.by_domain()))
        means[-1] |= contrast.missing("grounded", [[name] for name in domains])
        rows += [*by_domain, pooled[-1], means[-1]]
        notes += _missing_note(pooled[-1])
    apply_holm(pooled)
    apply_holm(means)
    note = f"Lift is in points. {POOLED} pools the tasks, and {DOMAIN_MEAN} averages the domains."
    columns = [MODEL, DOMAIN, MODE, BASELINE, *_COMPARISON, *details(P_VALUE), P_HOLM, *_MISSING]
    return Table("Lift in grounded TSR", columns, rows, [note, *notes] if rows else [no_contrast(options)])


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
    columns = [MODEL, MODE, BASELINE, Column("threshold", "threshold", "name"), *_COMPARISON]
    columns += details(P_VALUE)
    return Table("Lift by adherence threshold", columns, rows, [note if rows else no_contrast(options)])
