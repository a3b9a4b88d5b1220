"""Say in plain words which mode each model should use, or why the run cannot tell."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pandas as pd

from sopeval.analysis.compare import Contrast, ModelRuns, apply_holm, compare, models
from sopeval.analysis.outcomes import STOPPED, TrialGroup
from sopeval.analysis.stats import ALPHA, tasks_needed
from sopeval.analysis.tables.base import Row
from sopeval.analysis.trials import Options, Trials

# The least lift that a run is asked to detect.
WORTHWHILE = 0.05
SCRIPTED = "a scripted executor, not a model. Its figures test the harness and the benchmark"


@dataclass(frozen=True)
class ModelVerdict:
    model: str
    headline: str
    mode: str | None = None
    """The mode to use, or None where the run cannot tell."""
    details: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tasks_needed: int | None = None


@dataclass(frozen=True)
class Verdict:
    findings: list[ModelVerdict]
    warnings: list[str]
    """About the report as a whole."""


def verdict(trials: Trials, options: Options) -> Verdict:
    """Recommend a mode for each model, by the pooled lift in grounded TSR with Holm's correction."""
    runs = list(models(trials, options.threshold))
    lifts = [
        [contrast.names | compare([contrast.pairs("grounded")]) for contrast in run.against(options.baseline)]
        for run in runs
    ]
    lifts = [sorted((row for row in rows if row["pairs"]), key=lambda row: -row["lift"]) for rows in lifts]
    family = [row for rows in lifts for row in rows]
    apply_holm(family)
    findings = [_finding(run, rows, options, len(family)) for run, rows in zip(runs, lifts, strict=True)]
    verified = trials.frame[trials.frame["verified"]]
    for run, finding in zip(runs, findings, strict=True):
        finding.details.extend(by_construction(verified[verified["model"] == finding.model]))
        for mode, sample in run.modes.items():
            finding.warnings.extend(about_blind_answers(mode, sample))
    return Verdict(findings, about_trials(trials))


def _finding(run: ModelRuns, lifts: list[Row], options: Options, tests: int) -> ModelVerdict:
    if any(side["scripted"].any() for sample in run.modes.values() for side in (sample, sample.errors)):
        return ModelVerdict(run.name, f"This is {SCRIPTED}.")
    if not lifts:
        warnings = [line for mode, sample in run.modes.items() for line in about_mode(mode, sample)]
        return ModelVerdict(run.name, _why_no_lift(run, options), None, list(_rates(run)), warnings)
    advice = _advice(run, lifts, options, tests)
    details = [*(_described(run, row, advice) for row in lifts), *_runner_up(run, lifts)]
    caveats = (about_comparison(run.contrast(row["baseline"], row["mode"]), row) for row in lifts)
    return replace(advice, details=details, warnings=list(dict.fromkeys(chain(*caveats))))


def _advice(run: ModelRuns, lifts: list[Row], options: Options, tests: int) -> ModelVerdict:
    baseline = options.baseline
    if best := next((row for row in lifts if is_shown(row) and row["lift"] > 0), None):
        gain = f"it gains {100 * best['lift']:.1f} points of grounded TSR over {baseline}"
        return ModelVerdict(run.name, f"Use {best['mode']}: {gain}{_spend(run, best)}.", best["mode"])
    if not any(row["baseline_tsr"] or row["mode_tsr"] for row in lifts):
        return ModelVerdict(
            run.name, "No mode can be advised: none gave a grounded answer on the tasks compared."
        )
    others = lifts[0]["mode"] if len(lifts) == 1 else "every other mode"
    if all(map(is_shown, lifts)):
        loss = f"{'' if len(lifts) == 1 else 'at least '}{-100 * lifts[0]['lift']:.1f}"
        return ModelVerdict(
            run.name, f"Use {baseline}: {others} loses {loss} points of grounded TSR.", baseline
        )
    undecided = [row for row in lifts if not is_shown(row)]
    leader = next((row for row in undecided if not _rules_out_a_gain(row)), None)
    if leader is None:
        most = 100 * max(0.001, *(row["ci_high"] for row in undecided))
        headline = f"Keep {baseline}: no gain is shown, and any is likely under {most:.1f} points."
        return ModelVerdict(run.name, headline, baseline)
    changes = run.contrast(baseline, leader["mode"]).pairs("grounded").differences
    target = max(WORTHWHILE, round(abs(leader["lift"]), 2))
    # Padded like the interval, so that a few tasks with no difference do not promise an easy test.
    discordance = (float((changes**2).sum()) + 2) / (len(changes) + 2)
    needed = max(tasks_needed(target, discordance, ALPHA / tests), len(changes) + 1)
    return ModelVerdict(
        run.name,
        f"Too few tasks to tell {leader['mode']} from {baseline}. With {len(changes):,} now, "
        f"about {needed:,} would have an 80% chance of showing a {100 * target:.0f}-point difference.",
        tasks_needed=needed,
    )


def _rules_out_a_gain(row: Row) -> bool:
    """True if the interval excludes a worthwhile gain. A wide one that ends near 0 does not count."""
    return bool(row["ci_high"] < WORTHWHILE and row["ci_high"] - row["ci_low"] < 2 * WORTHWHILE)


def _described(run: ModelRuns, row: Row, advice: ModelVerdict) -> str:
    spend = "" if row["mode"] == advice.mode else _spend(run, row)  # which the headline gives
    chance = "p<0.001" if row["p_holm"] < 0.001 else f"p={row['p_holm']:.3f}"
    return (
        f"{row['mode']}: {row['mode_tsr']:.1%} grounded against {row['baseline_tsr']:.1%}, "
        f"{points(row['lift'])} points (95% interval {points(row['ci_low'])} to {points(row['ci_high'])}, "
        f"{chance}){spend}."
    )


def _spend(run: ModelRuns, row: Row) -> str:
    contrast = run.contrast(row["baseline"], row["mode"])
    cost, tokens, time = map(contrast.ratio, ("cost_usd", "input_tokens", "latency_s"))
    amounts = {"cost": cost} if cost is not None else {"input tokens": tokens}
    parts = [f"{x:.1f}x the {what}" for what, x in (amounts | {"time": time}).items() if x is not None]
    return f", for {' and '.join(parts)}" if parts else ""


def _runner_up(run: ModelRuns, lifts: list[Row]) -> Iterator[str]:
    """Yield how the best mode compares with the other modes that beat the baseline."""
    winners = [row["mode"] for row in lifts if is_shown(row) and row["lift"] > 0]
    duels = {mode: compare([run.contrast(mode, winners[0]).pairs("grounded")]) for mode in winners[1:]}
    apply_holm(list(duels.values()))
    if close := [mode for mode, duel in duels.items() if not (is_shown(duel) and duel["lift"] > 0)]:
        yield f"This run does not show that {winners[0]} beats {' or '.join(close)}, so cost may decide."


def _rates(run: ModelRuns) -> Iterator[str]:
    for mode, sample in run.modes.items():
        if (raw := sample.mean("raw")) is not None:
            grounded = sample.mean("grounded")
            also = "" if grounded is None else f", {grounded:.1%} grounded"
            yield f"{mode}: {raw:.1%} correct{also}; trials: {len(sample):,}."


def _why_no_lift(run: ModelRuns, options: Options) -> str:
    scored = [mode for mode, sample in run.modes.items() if len(sample)]
    if not scored:
        return "No verdict: every trial ended in an error. Run again to retry them."
    if len(run.modes) == 1:
        return f"No verdict: only {scored[0]} was run. Add a second mode to compare it with."
    if options.baseline not in run.modes:
        return f"No verdict: the baseline, {options.baseline}, was not run. Name another with --baseline."
    if any(len(contrast.pairs("raw")) for contrast in run.against(options.baseline)):
        return "No verdict: the expected tools are unknown, so no answer is known to be grounded."
    return f"No verdict: no task was scored under both {options.baseline} and another mode."


# A mishap in this share of trials is worth a warning even where no lift is shown.
_NOTABLE_SHARE = 0.05


def points(value: float) -> str:
    return f"{100 * value:+z.1f}"


def is_shown(row: Row) -> bool:
    """True if a lift is significant after Holm's correction."""
    return row["p_holm"] is not None and row["p_holm"] < ALPHA


def about_trials(trials: Trials) -> list[str]:
    """Return the warnings that hold for every table of these trials."""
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


def about_blind_answers(name: str, sample: TrialGroup) -> Iterator[str]:
    """Yield a warning about answers given before their calls' results, which coverage cannot see."""
    grounded = sample["grounded"] == 1
    # A verifying mode sends such an answer back.
    if blind := int((grounded & (sample["blind_answers"] > 0) & ~sample["verified"]).sum()):
        yield (
            f"Under {name}, {blind:,} of {grounded.sum():,} grounded answers came in the same turn as tool "
            "calls, before their results. Limit the model to one call a turn, or use mcp-verified."
        )


def about_mode(name: str, sample: TrialGroup, margin: float = _NOTABLE_SHARE) -> Iterator[str]:
    """Yield warnings of set-up problems that cost a mode at least `margin` of its trials."""
    failed = (sample["raw"] == 0) | (sample["grounded"] == 0)
    status, unparsed = sample["status"], sample["unparsed_calls"] > 0
    mishaps = [
        ("were cut off by the output cap", status == "truncated", "Raise --max-tokens."),
        ("hit the limit on turns, context or time", np.isin(status, STOPPED), "See --table limits."),
        ("failed after a tool call that could not be parsed", unparsed, "Check the endpoint."),
        (
            "gave no readable answer, or had a step refused too often",
            status == "no_answer",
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
    """Yield the caveats of a contrast. `row` is its pooled lift, with `p_holm`."""
    mode, baseline, lift = contrast.treatment_label, contrast.baseline_label, row["lift"]
    sides = [(baseline, contrast.baseline, lift > 0), (mode, contrast.treatment, lift < 0)]
    for name, sample, behind in sides:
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
            f"Errors ({missing['baseline_errors']:,} under {contrast.baseline_label}, "
            f"{missing['mode_errors']:,} under {contrast.treatment_label}) could explain the result: with "
            f"them the lift could be {points(least)} to {points(most)} points. Run again to retry them."
        )


def _across_domains(contrast: Contrast, row: Row) -> Iterator[str]:
    domains = contrast.pairs("grounded").by_domain()
    if len(domains) < 2:
        return
    mean = compare(domains, test=False)["lift"]
    if round(mean, 3) * round(row["lift"], 3) < 0:
        yield (
            f"The lift of {contrast.treatment_label} changes sign with the weights: "
            f"{points(row['lift'])} points over pooled tasks, {points(mean)} as a mean of domains."
        )
    rows = [compare([pairs]) | {"domain": pairs.domains[0]} for pairs in domains]
    apply_holm(rows)
    exceptions = [r for r in rows if is_shown(r) and not (is_shown(row) and r["lift"] * row["lift"] > 0)]
    if exceptions:
        listed = ", ".join(f"{r['domain']} {points(r['lift'])}" for r in exceptions)
        yield f"The lift of {contrast.treatment_label} departs from this in some domains: {listed}."
