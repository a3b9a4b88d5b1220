"""Say in plain words which mode each model should use, or why the run cannot tell."""

from collections.abc import Iterator
from dataclasses import dataclass

from sopeval.analysis import caveats
from sopeval.analysis.caveats import is_shown, points
from sopeval.analysis.options import Options
from sopeval.analysis.pairs import ModelRuns, compare, correct, models
from sopeval.analysis.stats import ALPHA, tasks_needed
from sopeval.analysis.table import Row
from sopeval.analysis.trials import Trials

# The least lift that a run is asked to detect.
WORTHWHILE = 0.05
SCRIPTED = "a scripted executor, not a model. Its figures test the harness and the benchmark"


@dataclass(frozen=True)
class Finding:
    model: str
    mode: str | None
    """The mode to use, or None where the run cannot tell."""
    headline: str
    details: list[str]
    warnings: list[str]
    tasks_needed: int | None = None


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    warnings: list[str]
    """About the report as a whole."""


@dataclass(frozen=True)
class _Advice:
    headline: str
    mode: str | None = None
    tasks_needed: int | None = None


def verdict(trials: Trials, options: Options) -> Verdict:
    """It rests on the pooled lift in grounded TSR, corrected over every model and mode."""
    runs = list(models(trials, options.threshold))
    lifts = [
        [contrast.names | compare([contrast.pairs("grounded")]) for contrast in run.against(options.baseline)]
        for run in runs
    ]
    lifts = [sorted((row for row in rows if row["pairs"]), key=lambda row: -row["lift"]) for rows in lifts]
    family = [row for rows in lifts for row in rows]
    correct(family)
    findings = [_finding(run, rows, options, len(family)) for run, rows in zip(runs, lifts, strict=True)]
    verified = trials.frame[trials.frame["verified"]]
    for run, finding in zip(runs, findings, strict=True):
        finding.details.extend(caveats.by_construction(verified[verified["model"] == finding.model]))
        for mode, sample in run.modes.items():
            finding.warnings.extend(caveats.about_blind_answers(mode, sample))
    return Verdict(findings, caveats.about_trials(trials))


def _finding(run: ModelRuns, lifts: list[Row], options: Options, tests: int) -> Finding:
    if any(side["scripted"].any() for sample in run.modes.values() for side in (sample, sample.errors)):
        return Finding(run.name, None, f"This is {SCRIPTED}.", [], [])
    if not lifts:
        warnings = [line for mode, sample in run.modes.items() for line in caveats.about_mode(mode, sample)]
        details = list(_rates(run))
        return Finding(run.name, None, _why_no_lift(run, options), details, warnings)
    advice = _advice(run, lifts, options, tests)
    details = [
        *(_described(run, row, advice) for row in lifts),
        *_runner_up(run, lifts),
    ]
    warnings = [
        line
        for row in lifts
        for line in caveats.about_comparison(run.contrast(row["baseline"], row["mode"]), row)
    ]
    return Finding(
        run.name, advice.mode, advice.headline, details, list(dict.fromkeys(warnings)), advice.tasks_needed
    )


def _advice(run: ModelRuns, lifts: list[Row], options: Options, tests: int) -> _Advice:
    baseline = options.baseline
    if best := next((row for row in lifts if is_shown(row) and row["lift"] > 0), None):
        gain = f"it gains {100 * best['lift']:.1f} points of grounded TSR over {baseline}"
        return _Advice(f"Use {best['mode']}: {gain}{_spend(run, best)}.", best["mode"])
    if not any(row["baseline_tsr"] or row["mode_tsr"] for row in lifts):
        return _Advice("No mode can be advised: none gave a grounded answer on the tasks compared.")
    others = lifts[0]["mode"] if len(lifts) == 1 else "every other mode"
    if all(map(is_shown, lifts)):
        loss = f"{'' if len(lifts) == 1 else 'at least '}{-100 * lifts[0]['lift']:.1f}"
        return _Advice(f"Use {baseline}: {others} loses {loss} points of grounded TSR.", baseline)
    undecided = [row for row in lifts if not is_shown(row)]
    leader = next((row for row in undecided if not _rules_out_a_gain(row)), None)
    if leader is None:
        most = 100 * max(0.001, *(row["ci_high"] for row in undecided))
        return _Advice(
            f"Keep {baseline}: no gain is shown, and any is likely under {most:.1f} points.", baseline
        )
    changes = run.contrast(baseline, leader["mode"]).pairs("grounded").differences
    target = max(WORTHWHILE, round(abs(leader["lift"]), 2))
    # Padded like the interval, so that a few tasks with no difference do not promise an easy test.
    discordance = (float((changes**2).sum()) + 2) / (len(changes) + 2)
    needed = max(tasks_needed(target, discordance, ALPHA / tests), len(changes) + 1)
    return _Advice(
        f"Too few tasks to tell {leader['mode']} from {baseline}. With {len(changes):,} now, "
        f"about {needed:,} would have an 80% chance of showing a {100 * target:.0f}-point difference.",
        tasks_needed=needed,
    )


def _rules_out_a_gain(row: Row) -> bool:
    """A wide interval that happens to end near 0 comes from a small run, and is not relied on."""
    return bool(row["ci_high"] < WORTHWHILE and row["ci_high"] - row["ci_low"] < 2 * WORTHWHILE)


def _described(run: ModelRuns, row: Row, advice: _Advice) -> str:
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
    """Beating the baseline by the most is not beating the other modes that beat it."""
    winners = [row["mode"] for row in lifts if is_shown(row) and row["lift"] > 0]
    duels = {mode: compare([run.contrast(mode, winners[0]).pairs("grounded")]) for mode in winners[1:]}
    correct(list(duels.values()))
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
