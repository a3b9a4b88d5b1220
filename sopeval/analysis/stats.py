"""The statistical methods of docs/metrics.md. The unit is always the task."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Floats = NDArray[np.float64]
Z = 1.959963984540054  # norm.ppf(0.975)
_RESAMPLES = 9999


def lift_interval(groups: Sequence[Floats]) -> tuple[float, float]:
    """A 95% interval for the mean of the groups' mean paired differences.

    With one group this is Bonett and Price's: two pseudo-tasks, +1 and -1, keep it honest where every
    difference is 0. With K groups, each gets pseudo-tasks of weight 1/K.
    """
    k = len(groups)
    centres, variances = [], []
    for differences in groups:
        n = len(differences) + 2 / k
        centres.append(differences.sum() / n)
        variances.append((((differences**2).sum() + 2 / k) / n - centres[-1] ** 2) / n)
    centre, margin = float(np.mean(centres)), Z * math.sqrt(sum(variances)) / k
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def paired_p_value(differences: Floats) -> float:
    """Flip the signs of the tasks' differences. Where all have one size, that is exactly McNemar's test."""
    moved = np.sort(differences[np.abs(differences) > 1e-12])  # sorted, so that row order cannot matter
    if len(moved) == 0:
        return 1.0
    if np.allclose(np.abs(moved), abs(moved[0])):
        return float(stats.binomtest(int((moved > 0).sum()), len(moved)).pvalue)
    test = stats.permutation_test(
        (moved,), np.mean, permutation_type="samples", n_resamples=_RESAMPLES, batch=500, rng=0
    )
    return float(test.pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted
