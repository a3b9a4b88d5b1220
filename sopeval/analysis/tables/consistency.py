"""Tables of path consistency: `consistency` tests it, and `paths` shows the paths."""

from sopeval.analysis.compare import (
    P_HOLM,
    P_VALUE,
    PAIRS,
    apply_holm_within,
    contrasts,
    has_contrast,
    no_contrast,
)
from sopeval.analysis.consistency import (
    NO_ADHERENT,
    Paths,
    adherent,
    agreement,
    between_tasks,
    branch_share,
    modal_share,
    path_counts,
    shared_tasks,
    within_tasks,
)
from sopeval.analysis.outcomes import samples
from sopeval.analysis.tables.base import BASELINE, DOMAIN, MODE, MODEL, Column, Row, Table, details
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials


@table("consistency", applies=has_contrast, order=26)
def consistency(trials: Trials, options: Options) -> Table:
    rows = []
    for contrast in contrasts(trials, options):
        tasks = shared_tasks(contrast.baseline, contrast.treatment)
        rows.append(contrast.names | {"within": "domain"} | between_tasks(tasks, same_branch=False))
        rows.append(contrast.names | {"within": "branch"} | between_tasks(tasks, same_branch=True))
        if (repeated := within_tasks(tasks))["pairs"]:
            rows.append(contrast.names | {"within": "task"} | repeated)
    apply_holm_within(rows, "within")
    columns = [
        *(MODEL, MODE, BASELINE, Column("within", "within a", "name"), PAIRS),
        Column("baseline_agreement", "baseline", "rate"),
        Column("mode_agreement", "this mode", "rate"),
        Column("lift", "lift", "points", undefined="it needs two such tasks that are adherent in both modes"),
        *(*details(P_VALUE), P_HOLM),
    ]
    note = (
        "The chance that two adherent trials take the same path, as a mean of domains, on tasks that are "
        "adherent in both modes. Within a branch of the SOP, or a task, a difference is noise."
    )
    return Table("Path consistency", columns, rows, [note if rows else no_contrast(options)])


@table("paths", order=32)
def paths(trials: Trials, options: Options) -> Table:
    rows = []
    for names, sample in samples(trials.frame, options.threshold, ["model", "domain", "mode"]):
        counts = path_counts(sample, "domain").get(names["domain"])
        row = names | {"adherent": len(adherent(sample)), "branches": len(set(adherent(sample)["branch"]))}
        rows.append(row | _described(counts) | {"branch_consistency": branch_share(sample)})
    columns = [
        *(MODEL, DOMAIN, MODE, Column("adherent", "adherent trials", "count")),
        Column("branches", "branches", "count"),
        Column("distinct_paths", "paths", "count"),
        Column("path_consistency", "on one path", "rate", undefined=NO_ADHERENT),
        Column("branch_consistency", "on one per branch", "rate", undefined=NO_ADHERENT),
        *details(Column("agreement", "agreement", "rate")),
        Column("tied", "tied", "count"),
        Column("commonest_path", "commonest path", "text"),
    ]
    note = (
        "Shares fall and counts of paths rise with the number of trials, so test them with `consistency`. "
        "Of paths tied for commonest, the first in alphabetical order is shown."
    )
    return Table("Paths of adherent trials", columns, rows, [note])


def _described(counts: Paths | None) -> Row:
    if not counts:
        return dict.fromkeys(["distinct_paths", "path_consistency", "agreement", "tied", "commonest_path"])
    most = max(counts.values())
    tied = [path for path, count in counts.items() if count == most]
    return {
        "distinct_paths": len(counts),
        "path_consistency": modal_share(counts),
        "agreement": agreement(counts),
        "tied": len(tied),
        "commonest_path": " > ".join(min(tied)) or "(no tool)",
    }
