"""Success and adherence: `summary` over all domains, `cells` for each, and the ungrounded share."""

from sopeval.analysis.consistency import NO_ADHERENT, average, branch_share, modal_share, path_counts
from sopeval.analysis.outcomes import Sample, samples
from sopeval.analysis.tables.base import (
    DOMAIN,
    ERRORS,
    MODE,
    MODEL,
    TRIALS,
    Column,
    Row,
    Table,
    details,
    rate_columns,
)
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.analysis.verdict import by_construction

_COUNTS = [TRIALS, ERRORS]
_RAW = rate_columns("raw_tsr", "raw TSR")
_GROUNDED = rate_columns("grounded_tsr", "grounded TSR")
_UNGROUNDED = rate_columns("ungrounded_rate", "ungrounded rate")
_SHARE = rate_columns("ungrounded_share", "ungrounded share", "no answer is known to be correct")
_ADHERENCE = rate_columns("adherence", "adherence")
_ACCURACY = rate_columns("acc_given_adherent", "right if adherent", NO_ADHERENT)
_STRICT = rate_columns("strict_adherence", "strictly adherent", "the records lack the expected calls")
_STRICT_TSR = rate_columns("strict_tsr", "strict TSR")
_PATHS = [
    Column("path_consistency", "on one path", "rate", undefined=NO_ADHERENT),
    Column("distinct_paths", "paths", "number", undefined=NO_ADHERENT),
]
_REST = details(
    *_UNGROUNDED, *_SHARE, *_ACCURACY, *_STRICT_TSR, Column("branch_consistency", "in branch", "rate")
)


@table("summary", main=True, order=10)
def summary(trials: Trials, options: Options) -> Table:
    columns = [MODEL, MODE, *_COUNTS, *_RAW, *_GROUNDED, *_ADHERENCE, *_STRICT, *_REST, *details(*_PATHS)]
    return Table("Summary", columns, _rows(trials, options, ["model", "mode"]), _notes(trials, options))


@table("cells", order=30)
def cells(trials: Trials, options: Options) -> Table:
    shown = [*_COUNTS, *_RAW, *_GROUNDED, *_ADHERENCE, *_PATHS]
    note = "On one path: the share of adherent trials on their commonest sequence of tools."
    rows = _rows(trials, options, ["model", "domain", "mode"])
    columns = [MODEL, DOMAIN, MODE, *shown, *details(*_STRICT), *_REST]
    return Table("Summary by domain", columns, rows, [*_notes(trials, options), note])


@table("ungrounded", order=46)
def ungrounded(trials: Trials, options: Options) -> Table:
    rows = [
        names | sample.counts | {"correct": int(sample["raw"].sum())} | _ungrounded(sample)
        for names, sample in samples(trials.frame, options.threshold, ["model", "domain", "mode"])
    ]
    columns = [MODEL, DOMAIN, MODE, *_COUNTS, Column("correct", "correct", "count"), *_UNGROUNDED, *_SHARE]
    note = "Ungrounded: correct and not adherent. The rate is of all trials, and the share of correct ones."
    return Table("Correct answers without the work", columns, rows, [note])


def _notes(trials: Trials, options: Options) -> list[str]:
    definitions = (
        f"Raw TSR: correct. Adherent: called at least {100 * options.threshold:g}% of the expected tools. "
        "Grounded TSR: both."
    )
    return [definitions, *by_construction(trials.frame)]


def _rows(trials: Trials, options: Options, keys: list[str]) -> list[Row]:
    return [names | _rates(sample) for names, sample in samples(trials.frame, options.threshold, keys)]


def _ungrounded(sample: Sample) -> Row:
    hits = sample["ungrounded"]
    return sample.rate("ungrounded_rate", hits) | sample.rate("ungrounded_share", hits, among=sample["raw"])


def _rates(sample: Sample) -> Row:
    paths = path_counts(sample, "domain").values()
    return {
        **sample.counts,
        **sample.rate("raw_tsr", sample["raw"]),
        **sample.rate("grounded_tsr", sample["grounded"]),
        **_ungrounded(sample),
        **sample.rate("adherence", sample["adherent"]),
        **sample.rate("acc_given_adherent", sample["grounded"], among=sample["adherent"]),
        **sample.rate("strict_adherence", sample["strict"]),
        **sample.rate("strict_tsr", sample["strict"] * sample["raw"]),
        "path_consistency": average(map(modal_share, paths)),
        "distinct_paths": average(map(len, paths)),
        "branch_consistency": branch_share(sample),
    }
