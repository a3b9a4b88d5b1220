"""The most keys that a model sums in one turn, and each probe of the search for it."""

from sopeval.analysis.tables.base import ERRORS, MODEL, Column, Row, Table, rate_cells, ratio, with_interval
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Trials
from sopeval.experiments.horizon.search import PASS_MARK, Probe, bracket, next_probe, probes_of
from sopeval.experiments.measures import (
    CENSORED,
    FORMAT_FAILURES,
    PROMPT,
    SAMPLES,
    SingleTurn,
    counted,
    grouped,
    has,
    samples_of,
)


def _searches(trials: Trials) -> list[tuple[Row, list[Probe]]]:
    groups = grouped(samples_of(trials, SingleTurn), lambda sample: (sample.model, sample.measures.prompt))
    return [
        ({"model": model, "prompt": prompt}, probes_of(group)) for (model, prompt), group in groups.items()
    ]


@table("single_turn", applies=has(SingleTurn), main=True, order=220)
def single_turn(trials: Trials, options: Options) -> Table:
    rows = []
    for names, probes in _searches(trials):
        passed, failed = bracket(probes)
        if next_probe(passed, failed.keys if failed else None, probes[-1].samples[0].measures.most_keys):
            limit = "the search is unfinished"
        elif failed is None:
            limit = "held at every length tried"
        else:
            limit = "accuracy fell" if failed.scored else "the context window filled"
        longest = passed if passed or (failed and failed.scored) else None
        rows.append(names | {"longest": longest, "limit": limit, "probes": len(probes)})
    columns = [
        MODEL,
        PROMPT,
        Column("longest", "most keys", "count"),
        Column("limit", "ended by", "text"),
        Column("probes", "probes", "count"),
    ]
    note = (
        f"The most keys summed with at least {PASS_MARK:.0%} accuracy. "
        "It is only a lower bound unless accuracy fell."
    )
    return Table("Longest task in a single turn", columns, rows, [note])


@table("single_turn_probes", applies=has(SingleTurn), main=True, order=221)
def single_turn_probes(trials: Trials, options: Options) -> Table:
    rows = [names | _probe_row(probe) for names, probes in _searches(trials) for probe in probes]
    accuracy = with_interval("accuracy", "accuracy", "rate")
    columns = [MODEL, PROMPT, Column("keys", "keys", "name"), SAMPLES, ERRORS, CENSORED, *accuracy]
    return Table("Probes of the single-turn search", [*columns, FORMAT_FAILURES], rows)


def _probe_row(probe: Probe) -> Row:
    scored = probe.scored
    return {
        "keys": probe.keys,
        "samples": len(scored),
        "errors": len(probe.samples) - len(counted(probe.samples)),
        "censored": sum(sample.censored for sample in probe.samples),
        **rate_cells("accuracy", probe.right, len(scored)),
        "format_failures": ratio(sum(sample.measures.answer is None for sample in scored), len(scored)),
    }
