"""Tables from records that are written out here, with no run behind them."""

from itertools import accumulate
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sopeval.experiments.horizon.survival import Survival, closed_form
from sopeval.experiments.measures import Rollout
from tests.support.runs import ROOT, assert_refused, table, trial, write_trials


def rollout(held, seen, turns=None):
    """Right for `held` turns, and seen for `seen`."""
    added = [1] * (turns or seen)
    answers = [total + (total > held) for total in accumulate(added)][:seen]
    return Rollout(
        keys_per_turn=1, prompt="direct", window=None, votes=1, steps=len(added), added=added, answers=answers
    )


def record(sample, measures, **more):
    return (
        trial(sample, called="", expected="", experiment=measures.experiment, measures=measures.model_dump())
        | more
    )


def test_the_closed_form():
    assert [closed_form(p, 0.5) for p in (0, 0.5, 0.9, 0.99, 0.999, 1)] == [1, 2, 7, 69, 693, None]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=12), st.sampled_from([0.25, 0.5, 0.9]))
def test_without_censoring_task_accuracy_is_the_share_still_right(held, level):
    survival = Survival([rollout(each, 10) for each in held])
    shares = [sum(each >= turn for each in held) / len(held) for turn in range(1, 11)]
    accuracy, size = survival.curve(10)
    assert list(accuracy) == pytest.approx(shares)
    assert list(size) == pytest.approx([len(held)] * 10)
    assert survival.horizon(level) == next((n for n, share in enumerate(shares, 1) if share < level), None)


def test_a_censored_rollout_counts_for_as_long_as_it_ran():
    survival = Survival([rollout(0, 4), rollout(9, 2, 4), rollout(2, 4), rollout(9, 4), rollout(9, 0, 4)])
    assert list(survival.curve(4)[0]) == pytest.approx([0.75, 0.75, 0.375, 0.375])
    assert survival.horizon(0.5) == 3


def test_the_interval_covers_the_true_horizon():
    rng, covered = Random(0), 0
    for _ in range(30):
        held = [next((n for n in range(60) if rng.random() > 0.97), 60) for _ in range(40)]
        low, high = Survival([rollout(each, 60) for each in held]).interval(0.5)
        covered += low <= closed_form(0.97, 0.5) <= (high or 60)
        assert (high or 60) - low < 40
    assert covered >= 27


def test_a_long_curve_is_binned_and_every_level_has_a_horizon(cli):
    path = write_trials(record(n, rollout(100 * n, 2000)) for n in range(1, 11))
    curve = table(cli, path, "horizon_curve")
    assert len(curve) < 150
    assert [row["turn"] for row in curve[:3] + curve[-1:]] == [1, 2, 3, 2000]
    levels = {row["level"]: row["horizon"] for row in table(cli, path, "horizon_levels")}
    assert (levels[0.95], levels[0.5], levels[0.1]) == (101, 601, 1001)


def test_samples_that_never_ran_give_no_figures(cli):
    path = write_trials(
        [record(0, rollout(0, 0, 3), status="context_overflow"), record(1, rollout(0, 0, 3), status="error")]
    )
    (row,) = table(cli, path, "horizon")
    assert (row["censored"], row["errors"], row["horizon"], row["turn_accuracy"]) == (1, 1, None, None)


def test_damaged_measures_name_their_line(cli):
    path = write_trials([record(0, rollout(1, 2)) | {"measures": {}}])
    assert_refused(cli("report", path), "line 1", "keys_per_turn")


def chain(steps, won, lost, full=0):
    statuses = ["ok"] * (won + lost) + ["context_overflow"] * full
    shape = {"domain": f"chain_{steps}", "measures": {"sop_steps": steps, "branching": 0}}
    usage = {"input_tokens": steps**2, "output_tokens": 1}
    return [
        trial(n, correct=n < won, status=status, usage=usage, **shape) for n, status in enumerate(statuses)
    ]


def test_a_mode_has_a_measured_and_a_fitted_horizon(cli):
    lengths = {steps: round(200 * 0.97**steps) for steps in (5, 20, 50)}
    path = write_trials(each for steps, won in lengths.items() for each in chain(steps, won, 200 - won))
    (row,) = table(cli, path, "sop_horizon")
    assert (row["more_than"], row["horizon"], row["fitted_horizon"]) == (20, 50, 23)
    assert 19 <= row["fitted_horizon_low"] < 23 < row["fitted_horizon_high"] <= 28
    assert row["growth"] == pytest.approx(2)


def test_a_full_context_sets_no_horizon_for_a_mode(cli):
    (row,) = table(cli, write_trials(chain(5, 4, 0) + chain(50, 0, 1, full=3)), "sop_horizon")
    assert (row["horizon"], row["more_than"], row["limit"], row["fitted_horizon"]) == (
        None,
        5,
        "the context window filled",
        None,
    )


def repeats(task, answers, logprobs=True):
    """`a` is the right answer. Any other is unsure of itself from the first of its four turns."""
    for repeat, given_answer in enumerate(answers):
        right = given_answer == "a"
        turns = [{"tokens": 25, "logprob": -0.1 if right or turn else -2.0} for turn in range(4)]
        more = {"status": "no_answer"} if given_answer == "-" else {"answer": {"decision": given_answer}}
        more |= {
            "usage": {"input_tokens": 90, "output_tokens": 10},
            "scored_turns": turns if logprobs else None,
        }
        yield trial(task, correct=right, repeat=repeat, **more)


def selection(cli, records):
    rows = table(cli, write_trials(records), "selection")
    return {(row["method"], row["repeats"]): (row["accuracy"], row["tokens"]) for row in rows}


def test_a_majority_splits_ties_and_ignores_spelling_and_silence(cli):
    tasks = ["aab", "abc", "a--", "aBb", "---"]
    found = selection(
        cli, (each for n, task in enumerate(tasks) for each in repeats(n, task, logprobs=False))
    )
    assert found["majority vote", 1] == pytest.approx((5 / 15, 100))
    assert found["majority vote", 3] == pytest.approx(((1 + 1 / 3 + 1 + 0 + 0) / 5, 300))
    assert {method for method, _ in found} == {"majority vote"}
    assert "Confidence is unavailable" in cli("report trials.jsonl --table selection").out


def test_early_stopping_pays_for_abandoned_trials_only_up_to_their_weak_turn(cli):
    found = selection(cli, (each for task in range(10) for each in repeats(task, "abb")))
    assert found["majority vote", 3] == (0, 300)
    assert found["most confident", 3] == (1, 300)
    assert found["early stop", 3] == (1, 150)


def test_trials_without_their_answers_give_no_selection(cli):
    records = [trial(0, repeat=0), *(trial(0, repeat=n, correct=False, status="no_answer") for n in (1, 2))]
    assert selection(cli, records) == {}


def test_a_task_never_tunes_its_own_threshold(cli):
    found = selection(cli, repeats(0, "abb"))
    assert found["early stop", 3] == found["majority vote", 3]


def test_the_published_scores_give_the_published_figures(cli):
    folder = ROOT / "reports" / "horizon"
    text = (folder / "README.md").read_text(encoding="utf-8")
    assert f"| {table(cli, folder / 'sums.jsonl', 'horizon')[0]['turn_accuracy']:.1%} |" in text
    for row in table(cli, folder / "tokens.jsonl", "sop_horizon"):
        assert f"{row['growth']:.2f} under `{row['mode']}`" in text
    for row in table(cli, folder / "selection.jsonl", "selection"):
        assert f"| {row['method']} | {row['repeats']} | 5 | {row['accuracy']:.1%}" in text
