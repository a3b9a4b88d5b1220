"""Score trials at a threshold, and pair them across modes."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from sopeval.analysis.options import Options
from sopeval.analysis.stats import Floats


def scored(trials: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """The trials that count, with their outcomes as 0 or 1, and NaN where expected tools are unknown."""
    counted = trials[trials["status"] != "error"]
    raw = counted["correct"].astype(float)
    adherent = (counted["coverage"] >= threshold - 1e-9).astype(float).where(counted["coverage"].notna())
    return counted.assign(
        raw=raw, adherent=adherent, grounded=raw * adherent, ungrounded=raw * (1 - adherent)
    )


@dataclass(frozen=True)
class Pairs:
    """One model's outcomes on the tasks that it has in two modes: a row for each (domain, task id)."""

    model: str
    mode: str
    tasks: pd.DataFrame


def differences(tasks: pd.DataFrame) -> Floats:
    return (tasks["mode"] - tasks["baseline"]).to_numpy(dtype=float)


def paired(trials: pd.DataFrame, options: Options) -> Iterator[Pairs]:
    """Pair each mode with the baseline. A task's outcome is its mean grounded success over repeats."""
    outcomes = scored(trials, options.threshold)
    for model, modes in trials.groupby("model")["mode"].unique().items():
        own = outcomes[outcomes["model"] == model]
        means = {
            mode: own[own["mode"] == mode].groupby(["domain", "task_id"])["grounded"].mean() for mode in modes
        }
        if options.baseline in means:
            for mode in sorted(means.keys() - {options.baseline}):
                both = pd.DataFrame({"baseline": means[options.baseline], "mode": means[mode]}).dropna()
                yield Pairs(str(model), mode, both)
