"""A paired comparison of any two selections of trials."""

import pytest

from sopeval import build_table, load_trials
from sopeval.analysis.compare import Contrast, compare
from tests.analysis.support import worked_example
from tests.support.runs import trial, write_trials

pytestmark = pytest.mark.usefixtures("cli")


def frame(records):
    return load_trials(write_trials(records)).frame


def test_two_runs_of_one_model_and_mode_are_paired_by_domain_and_task():
    old = frame([trial(0), trial(1, correct=False), trial(2), trial(1, domain="e", correct=False), trial(3)])
    new = frame([trial(1), trial(2), trial(1, domain="e"), trial(3, status="error"), trial(9, correct=False)])
    contrast = Contrast.between(old, new, ("old", "new"))
    pairs = contrast.pairs("grounded")
    assert list(zip(pairs.domains, pairs.differences, strict=True)) == [("d", 1), ("d", 0), ("e", 1)]
    assert compare([pairs])["p_value"] == pytest.approx(0.5)
    missing = contrast.missing("grounded", [contrast.domains])
    assert (missing["mode_errors"], missing["unpaired"]) == (1, 3)
    assert compare([Contrast.between(old, new[:0]).pairs("grounded")])["pairs"] == 0


def test_two_modes_in_any_row_order_give_the_lift_tables_figures():
    trials = load_trials(write_trials(worked_example()))
    rows = trials.frame.sample(frac=1, random_state=0)
    contrast = Contrast.between(rows[rows["mode"] == "prompt"], rows[rows["mode"] == "mcp"])
    pooled = next(row for row in build_table(trials, "lift").rows if row["domain"] == "ALL")
    assert compare([contrast.pairs("grounded")]).items() <= pooled.items()
