"""The advice at the top of a report."""

import re
from itertools import product

import numpy as np
import pytest

from sopeval.analysis.glossary import GLOSSES
from sopeval.analysis.load import load_trials
from sopeval.analysis.stats import agreeing_interval, lift_interval, paired_p_value, tasks_needed
from sopeval.analysis.trials import Options
from sopeval.analysis.verdict import verdict
from sopeval.runner.modes.registry import MODES
from tests.analysis.support import paired
from tests.support.runs import table, trial, write_trials


def finding(records):
    return verdict(load_trials(write_trials(records)), Options()).findings[0]


def changed(records, mode, count, **fields):
    """The same records, with other fields in some of a mode's failed trials."""
    chosen = [record for record in records if record["mode"] == mode and not record["correct"]][:count]
    return [record | fields if record in chosen else record for record in records]


def test_a_winner_is_named_with_its_gain_and_its_price(cli):
    records = [r | {"cost_usd": 0.02 if r["mode"] == "mcp" else 0.008} for r in paired((20, 12, 2, 6))]
    (row,) = table(cli, write_trials(records), "verdict")
    assert (row["mode"], row["warnings"]) == ("mcp", "")
    assert row["headline"] == (
        "Use mcp: it gains 25.0 points of grounded TSR over prompt (mcp 80.0%, prompt 55.0%), "
        "for 2.5x the cost."
    )
    assert "80.0% grounded TSR against 55.0% under prompt, on 40 tasks" in row["details"]


@pytest.mark.parametrize(
    ("counts", "mode", "words"),
    [
        ((20, 2, 12, 6), "prompt", "Use prompt: mcp loses 25.0 points"),
        ((900, 20, 20, 60), "prompt", "Keep prompt: no gain is shown, and any is likely under 1.3 points"),
        ((0, 0, 4, 4), None, "prompt is ahead of mcp in grounded TSR (mcp 0.0%, prompt 50.0%). Too few"),
        ((29, 0, 0, 1), None, "showing a difference of 5 points"),
        ((0, 0, 0, 30), None, "none gave a grounded answer"),
    ],
)
def test_other_outcomes(counts, mode, words):
    found = finding(paired(counts))
    assert found.mode == mode
    assert words in found.headline


def test_a_small_run_is_told_how_many_tasks_would_do():
    """The lift rounds to 10 points, and with the two pseudo-tasks 9 tasks in 51 differ."""
    found = finding(paired((31, 6, 1, 11)))
    assert found.headline.startswith("mcp is ahead of prompt")
    assert "Too few tasks to be sure: with 49 now, about" in found.headline
    assert found.tasks_needed == tasks_needed(0.1, 9 / 51)


def test_advice_needs_the_corrected_test():
    alone = paired((10, 6, 0, 4))
    assert finding(alone).mode == "mcp"
    assert finding(alone + paired((10, 1, 1, 4), model="n")).mode is None


def test_two_winners_that_cannot_be_told_apart():
    right = {"prompt": 5, "mcp": 25, "chunked": 24}
    found = finding([trial(task, mode, task < count) for mode, count in right.items() for task in range(30)])
    assert found.mode == "mcp"
    assert "does not show that mcp beats chunked" in found.details[-1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"status": "truncated"}, "output cap"),
        ({"status": "max_turns"}, "limit on turns"),
        ({"status": "no_answer"}, "no readable answer"),
        ({"oddities": {"unparsed_tool_call": 1}}, "could not be parsed"),
    ],
)
def test_the_losers_mishaps_are_a_warning_when_they_could_explain_the_gap(fields, words):
    records = paired((40, 30, 2, 28))
    (warning,) = finding(changed(records, "prompt", 25, **fields)).warnings
    assert "Under prompt, 25 of 100" in warning.text
    assert words in warning.text
    assert finding(changed(records, "prompt", 2, **fields)).warnings == []
    assert finding(changed(records, "mcp", 25, **fields)).warnings == []


def test_errors_that_could_explain_the_gap():
    def with_errors(count):
        lost = [r for t in range(count) for r in (trial(f"e{t}"), trial(f"e{t}", "mcp", status="error"))]
        return finding(paired((20, 20, 2, 6)) + lost).warnings

    assert with_errors(1) == []
    assert "Errors (0 under prompt, 20 under mcp) could explain" in with_errors(20)[0].text


def test_a_gain_that_hides_a_loss():
    records = paired((50, 40, 0, 110), domain="large") + paired((0, 0, 10, 0), domain="small")
    sign, domain = map(str, finding(records).warnings)
    assert "+14.3 points over pooled tasks, -40.0 as a mean" in sign
    assert "small -100.0" in domain
    shortcuts = [trial(t, called="") for t in range(20)] + [trial(t, "mcp", t < 12) for t in range(20)]
    assert "fewer correct answers than prompt: -40.0" in finding(shortcuts).warnings[0].text


def test_a_verified_mode_is_adherent_by_construction():
    records = [
        r | {"verified": r["mode"] != "prompt"} for r in paired((5, 9, 0, 0), ("prompt", "mcp-verified"))
    ]
    assert "Under mcp-verified the server checks each step" in finding(records).details[-1]


def test_a_script_gets_no_advice():
    found = finding(paired((5, 9, 0, 0), scripted=True))
    assert (found.mode, "not a model" in found.headline) == (None, True)


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([trial(1)], "only prompt was run"),
        ([trial(1, status="error")], "every trial ended in an error"),
        (paired((1, 0, 0, 0), ("plain", "mcp")), "the baseline, prompt, was not run"),
        (paired((1, 0, 0, 0), expected_tools=None), "expected tools are unknown"),
        ([trial(1), trial(2, "mcp")], "no task was scored under both"),
    ],
)
def test_why_there_is_no_verdict(records, words):
    found = finding(records)
    assert found.mode is None
    assert words in found.headline


def test_a_grounded_answer_that_came_before_its_results_is_warned_of(cli):
    blind = {"oddities": {"answer_beside_calls": 1}}
    records = [trial(1, **blind), trial(2), trial(3, correct=False, **blind)]
    records += [trial(task, "mcp-verified", verified=True, **blind) for task in (1, 2, 3)]
    (finding,) = table(cli, write_trials(records), "verdict")
    assert "Under prompt, 1 of 2 grounded answers came in the same turn" in finding["warnings"]
    assert "Under mcp-verified" not in finding["warnings"]


def test_an_interval_never_contradicts_its_test():
    for gains, losses, repeats, tests in product(range(12), range(4), (1, 5), (1, 2, 14)):
        changes = np.array([1] * gains + [-1] * losses + [0] * 15) / repeats
        p_value = min(1, tests * paired_p_value(changes))
        low, high = agreeing_interval(changes.mean(), lift_interval([changes]), p_value)
        assert (low <= 0 <= high) == (p_value >= 0.05)


def test_the_verdict_and_the_lift_table_show_one_interval_and_one_test(cli):
    records = paired((10, 3, 12, 5)) + paired((10, 10, 3, 7), model="n")
    text = " ".join(cli("report", write_trials(records)).out.split())
    assert "chance (95% interval -51.4 to +0.0 once moved to agree with the test, p=0.070)" in text
    assert "† This end of the interval is moved" in text
    assert "-30.0 [-51.4, +0.0†]" in cli("report trials.jsonl --table thresholds --thresholds 0.5").out
    assert re.findall(r"-30.0 \[-51.4, (\S+)\] (\S+)", text) == [("+0.0†", "0.070")]
    assert table(cli, "trials.jsonl", "lift")[1]["ci_high"] == pytest.approx(-0.048, abs=1e-3)


@pytest.mark.parametrize(("twin_answer", "rate", "is_warned"), [("a", "0.0%", True), ("b", "100.0%", False)])
def test_the_verdict_gives_twin_tsr_and_warns_of_answers_that_do_not_change(twin_answer, rate, is_warned):
    records = [trial(n, mode, answer="a") for n in range(4) for mode in ("prompt", "mcp")]
    twin = {"answer": twin_answer, "correct": twin_answer == "b"}
    found = finding(
        [*records, *(r | twin | {"task_id": f"{r['task_id']}t", "twin_of": r["task_id"]} for r in records)]
    )
    assert found.details[-1].endswith(f"both be won, is {rate} under mcp, {rate} under prompt.")
    assert [(w.table, w.decisive) for w in found.warnings] == [("twins", True)] * is_warned


def test_a_warning_names_its_trials_and_says_when_they_are_of_shared_tasks_only():
    records = [trial(n, correct=False, status="truncated") for n in range(6)]
    (warning,) = finding([*records, trial(4, "mcp"), trial(5, "mcp")]).warnings
    assert warning.text.startswith("Under prompt, 2 of 2 trials on the shared tasks were cut off")
    named = load_trials("trials.jsonl").frame.take(list(warning.trials))
    assert named[["mode", "task_id"]].to_numpy().tolist() == [["prompt", "4"], ["prompt", "5"]]


def test_few_warnings_lead_and_a_file_names_no_flag(cli):
    right = {"prompt": 10, "mcp": 14, "chunked": 12, "planner": 8}
    records = [
        trial(t, mode, t < count, model=model, status="ok" if t < count else "truncated")
        for model, (mode, count), t in product("mn", right.items(), range(20))
    ]
    found = verdict(load_trials(write_trials(records)), Options())
    leading = [[w.table for w in each.warnings if w.decisive] for each in found.findings]
    assert (leading, len(found.lesser_warnings)) == ([["limits"] * 2, ["limits"]], 5)
    assert "--max-tokens" in cli("report trials.jsonl").out
    page = cli("report trials.jsonl --format markdown").out
    assert not re.search(r"--\w", page)
    assert f"**planner**: {GLOSSES['planner']}" in page


def test_every_mode_has_a_gloss():
    assert MODES.keys() <= GLOSSES.keys()
