"""The methods, against scipy.stats and in seeded simulations of runs whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from sopeval.analysis.compare import Pairs, compare
from sopeval.analysis.stats import (
    cost_interval,
    holm,
    new_domain_interval,
    paired_p_value,
    signed_rank_p_value,
    tasks_needed,
    wilson,
)
from sopeval.analysis.tables.consistency import Paths, TaskPaths, between_tasks

RUNS = 1000
# Two standard errors of a simulated 5%.
SLACK = 2 * (0.05 * 0.95 / RUNS) ** 0.5


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize(("k", "n"), [(0, 1), (0, 30), (23, 40), (30, 30), (1900, 1934)])
def test_wilson_is_scipys(k, n):
    assert wilson(k, n) == pytest.approx(tuple(stats.binomtest(k, n).proportion_ci(method="wilson")))


@pytest.mark.parametrize(("b", "c"), [(12, 3), (4, 8), (5, 5), (0, 1), (6, 0), (300, 240)])
def test_one_repeat_is_mcnemar(b, c):
    differences = np.array([1.0] * b + [-1.0] * c + [0.0] * 7)
    assert paired_p_value(differences) == pytest.approx(stats.binomtest(b, b + c).pvalue)


@pytest.mark.parametrize(
    ("tasks", "repeats", "error"), [(9, 3, 1e-9), (13, 5, 1e-9), (200, 9, 0.02), (1200, 400, 0.02)]
)
def test_sign_flips_are_scipys(rng, tasks, repeats, error):
    gains = rng.integers(-repeats, repeats + 1, tasks)  # whole, so that scipy sees every tie
    flips = stats.permutation_test((gains,), np.sum, permutation_type="samples", batch=500, rng=0)
    assert paired_p_value(gains / repeats) == pytest.approx(flips.pvalue, abs=error)


@pytest.mark.parametrize(("tasks", "error"), [(12, 1e-9), (45, 0.015), (900, 1e-9)])
def test_wilcoxon_is_scipys(rng, tasks, error):
    logs = rng.normal(0.05, 1, tasks)
    assert signed_rank_p_value(logs) == pytest.approx(stats.wilcoxon(logs).pvalue, abs=error)


def test_the_interval_for_other_domains_is_students():
    lifts = [0.225, -0.04, 0]
    assert new_domain_interval(lifts) == pytest.approx(
        tuple(stats.ttest_1samp(lifts, 0).confidence_interval())
    )
    assert new_domain_interval([0.1]) is new_domain_interval([0.1, 0.1]) is None


@pytest.mark.parametrize(("gained", "lost"), [(1, 0), (9, 2), (0, 900), (480, 520), (60_500, 59_500)])
def test_mcnemar_is_scipys_binomial_test(gained, lost):
    expected = stats.binomtest(gained, gained + lost).pvalue
    assert paired_p_value(np.repeat([1.0, -1.0], [gained, lost])) == pytest.approx(expected, rel=1e-8, abs=0)


def test_a_p_value_that_ends_in_a_5_carries_no_rounding_error():
    assert paired_p_value(np.ones(5)) == paired_p_value(np.array([1, 1, 1, 0.5, 0.5])) == 0.0625


def test_holm_steps_down_and_never_falls():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("lift", "discordance", "tasks"), [(0.05, 0.2, 658), (0.1, 0.2, 168), (0.2, 0.3, 61)]
)
def test_tasks_needed_give_the_power_promised(rng, lift, discordance, tasks):
    assert tasks_needed(lift, discordance) == tasks
    chances = [(discordance + lift) / 2, (discordance - lift) / 2, 1 - discordance]
    found = [paired_p_value(rng.choice([1.0, -1.0, 0.0], tasks, p=chances)) < 0.05 for _ in range(RUNS)]
    assert np.mean(found) == pytest.approx(0.8, abs=0.03)


def simulated(rng, tasks, repeats, lift):
    """A mode suits some tasks and not others, so a task's repeats are far from independent."""
    baseline = rng.choice([0.35, 0.5], tasks)
    mode = baseline + lift + rng.choice([-0.35, 0.35], tasks)
    before, after = (rng.binomial(repeats, chance) / repeats for chance in (baseline, mode))
    return Pairs(np.zeros(tasks), before, after, after - before)


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.parametrize("sizes", [[30], [150], [30, 60, 274]], ids=["30", "150", "domain mean"])
def test_lift_intervals_cover(rng, sizes, repeats):
    found = [compare([simulated(rng, n, repeats, 0.1) for n in sizes], test=False) for _ in range(RUNS)]
    assert 0.95 - SLACK <= np.mean([row["ci_low"] <= 0.1 <= row["ci_high"] for row in found]) < 0.99


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("sizes", [[30], [12, 20]], ids=["pooled", "domain mean"])
def test_the_paired_test_holds_its_level(rng, sizes, repeats):
    found = [compare([simulated(rng, n, repeats, 0) for n in sizes])["p_value"] < 0.05 for _ in range(RUNS)]
    assert 0.01 < np.mean(found) <= 0.05 + SLACK


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.parametrize("rate", [0.5, 0.9])
def test_rate_intervals_cover(rng, rate, repeats):
    def covers():
        chances = rng.beta(rate / 2, (1 - rate) / 2, 60)
        low, high = wilson((rng.binomial(repeats, chances) / repeats).sum(), 60)
        return low <= rate <= high

    assert np.mean([covers() for _ in range(RUNS)]) >= 0.95 - SLACK


def test_the_cost_interval_is_scipys_bootstrap_of_the_inverse(rng):
    costs, won = rng.uniform(1, 3, 200), rng.binomial(1, 0.6, 200).astype(float)
    inverse = stats.bootstrap(
        (won, costs), lambda w, c, axis: w.sum(axis) / c.sum(axis), paired=True, method="percentile", rng=0
    ).confidence_interval
    assert cost_interval(costs, won) == pytest.approx((1 / inverse.high, 1 / inverse.low), rel=0.015)
    assert cost_interval(costs, np.arange(200.0) == 0)[1] is None


@pytest.mark.parametrize("repeats", [(1, 1), (3, 3), (1, 3)])
def test_the_test_of_path_agreement_holds_its_level(rng, repeats):
    def paths(count):
        return Paths((int(path),) for path in rng.choice(4, count, p=[0.5, 0.3, 0.1, 0.1]))

    def rejects():
        tasks = [TaskPaths(domain, (), *map(paths, repeats)) for domain in "a" * 6 + "b" * 6]
        return between_tasks(tasks, same_branch=False)["p_value"] < 0.05

    assert 0.005 < np.mean([rejects() for _ in range(RUNS)]) <= 0.05 + SLACK
