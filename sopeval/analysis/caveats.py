"""What could mislead the reader of a report, or of one comparison in it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from sopeval.analysis.outcomes import STOPPED, Sample
from sopeval.analysis.pairs import Contrast, compare, correct
from sopeval.analysis.stats import ALPHA
from sopeval.analysis.table import Row
from sopeval.analysis.trials import Trials

# A mishap in this share of trials is worth a warning even where no lift is shown.
_NOTABLE_SHARE = 0.05


def points(value: float) -> str:
    return f"{100 * value:+z.1f}"


def is_shown(row: Row) -> bool:
    """Whether a lift is more than chance, after Holm's correction."""
    return row["p_holm"] is not None and row["p_holm"] < ALPHA


def about_trials(trials: Trials) -> list[str]:
    """What holds for every table of these trials."""
    frame = trials.frame
    counted = frame[frame["status"] != "error"]
    caveats = list(trials.warnings)
    if frame.empty and trials.experiments.empty:
        caveats.append("There are no trials.")
    if errors := len(frame) - len(counted):
        caveats.append(f"{errors:,} of {len(frame):,} trials ended in an error, and are in no figure.")
    if unknown := int(counted["coverage"].isna().sum()):
        caveats.append(
            f"Expected tools are unknown for {unknown:,} of {len(counted):,} trials. A rate that needs them "
            "is a dash, and lifts leave those tasks out. --expected-tools majority estimates them."
        )
    if vacuous := sum(tools == () for tools in counted["expected_tools"]):
        caveats.append(f"{vacuous:,} of {len(counted):,} trials expect no tool, and so are always adherent.")
    return caveats


def by_construction(frame: pd.DataFrame) -> list[str]:
    modes = " and ".join(sorted(frame.loc[frame["verified"], "mode"].unique()))
    note = (
        f"Under {modes} the server checks each step, so adherence holds by construction on the branch that "
        "a trial takes. Only a wrong branch or an unfinished trial lowers it. Read raw TSR too."
    )
    return [note] if modes else []


def about_blind_answers(name: str, sample: Sample) -> Iterator[str]:
    """Coverage goes by names, so it cannot see that an answer came before its calls' results did."""
    grounded = sample["grounded"] == 1
    # A verifying mode sends such an answer back.
    if blind := int((grounded & (sample["blind_answers"] > 0) & ~sample["verified"]).sum()):
        yield (
            f"Under {name}, {blind:,} of {grounded.sum():,} grounded answers came in the same turn as tool "
            "calls, before their results. Limit the model to one call a turn, or use mcp-verified."
        )


def about_mode(name: str, sample: Sample, margin: float = _NOTABLE_SHARE) -> Iterator[str]:
    """Mishaps that may be the set-up's fault, if they cost a mode at least `margin` of its trials."""
    failed = (sample["raw"] == 0) | (sample["grounded"] == 0)
    mishaps = [
        ("were cut off by the output cap", sample["status"] == "truncated", "Raise --max-tokens."),
        (
            "hit the limit on turns, context or time",
            np.isin(sample["status"], STOPPED),
            "See --table limits.",
        ),
        (
            "failed after a tool call that could not be parsed",
            sample["unparsed_calls"] > 0,
            "Check the endpoint.",
        ),
        (
            "gave no readable answer, or had a step refused too often",
            sample["status"] == "no_answer",
            "Read one with `sopeval show`, and compare with --prose-answers.",
        ),
    ]
    affected = failed & np.any([happened for _, happened, _ in mishaps], axis=0)
    if affected.sum() >= margin * len(sample):
        for what, happened, remedy in mishaps:
            if count := int((failed & happened).sum()):
                yield (
                    f"Under {name}, {count:,} of {len(sample):,} trials {what}, "
                    f"which could explain the result. {remedy}"
                )


def about_comparison(contrast: Contrast, row: Row) -> Iterator[str]:
    """`row` is the contrast's pooled lift, with `p_holm`."""
    mode, baseline, lift = contrast.mode_name, contrast.baseline_name, row["lift"]
    for name, sample, behind in ((baseline, contrast.baseline, lift > 0), (mode, contrast.mode, lift < 0)):
        if not is_shown(row):
            yield from about_mode(name, sample)
        elif behind:  # only the loser's mishaps can make a gap, and they need only close it to chance
            yield from about_mode(name, sample, max(0.0, row["ci_low"] if lift > 0 else -row["ci_high"]))
    yield from _missing(contrast, row)
    if (raw := compare([contrast.pairs("raw")]))["p_value"] < ALPHA and raw["lift"] < 0 <= lift:
        yield f"{mode} gives fewer correct answers than {baseline}: {points(raw['lift'])} points of raw TSR."
    yield from _across_domains(contrast, row)


def _missing(contrast: Contrast, row: Row) -> Iterator[str]:
    missing = contrast.missing("grounded", [contrast.domains])
    if not missing["errors"] or missing["lift_min"] is None:
        return
    least, most = missing["lift_min"], missing["lift_max"]
    low, high = row["ci_low"] + least - row["lift"], row["ci_high"] + most - row["lift"]
    if low <= 0 <= high if is_shown(row) else most - least >= _NOTABLE_SHARE:
        yield (
            f"Errors ({missing['baseline_errors']:,} under {contrast.baseline_name}, "
            f"{missing['mode_errors']:,} under {contrast.mode_name}) could explain the result: with them the "
            f"lift could be {points(least)} to {points(most)} points. Run again to retry them."
        )


def _across_domains(contrast: Contrast, row: Row) -> Iterator[str]:
    domains = contrast.pairs("grounded").by_domain()
    if len(domains) < 2:
        return
    mean = compare(domains, test=False)["lift"]
    if round(mean, 3) * round(row["lift"], 3) < 0:
        yield (
            f"The lift of {contrast.mode_name} changes sign with the weights: {points(row['lift'])} points "
            f"over pooled tasks, {points(mean)} as a mean of domains."
        )
    rows = [compare([pairs]) | {"domain": pairs.domains[0]} for pairs in domains]
    correct(rows)
    exceptions = [r for r in rows if is_shown(r) and not (is_shown(row) and r["lift"] * row["lift"] > 0)]
    if exceptions:
        listed = ", ".join(f"{r['domain']} {points(r['lift'])}" for r in exceptions)
        yield f"The lift of {contrast.mode_name} departs from this in some domains: {listed}."
