"""Strict adherence and the cause of a failure."""

import pytest

from sopeval.analysis.load import load_trials
from tests.analysis.support import assert_has, rows
from tests.support.runs import table, trial, write_trials

LABEL = "Keep away from heat and open flame."


def call(name, result="r", **arguments):
    return {"name": name, "arguments": {"id": "T-1"} | arguments, "ok": True, "result_hash": result}


def failed(made, error="Try later.", **more):
    return made | {"ok": False, "error": error, "result_hash": None} | more


A, B, C = call("a"), call("b", amount=4), call("c", text=LABEL)
NO_RECORD = failed(call("a"), "No record.")


def record(calls, steps=([A, B], [C]), task=1, correct=False, **more):
    expected = [{"step": n, "tool_calls": list(step), "outputs": {}} for n, step in enumerate(steps, 1)]
    tools = {made["name"] for step in steps for made in step}
    return trial(task, correct=correct, called=calls, expected=tools, expected_steps=expected, **more)


CASES = {
    "faithful": (record([A, B, C]), None, "wrong_decision"),
    "any order within a step": (record([B, A, C]), None, "wrong_decision"),
    "extra calls and retries": (record([C, call("z"), failed(A), A, B, A, C]), None, "wrong_decision"),
    "another spelling": (record([call("a", id="t_1"), call("b", amount="4.0"), C]), None, "wrong_decision"),
    "an optional argument": (record([call("a", verbose=True), B, C]), None, "wrong_decision"),
    "prose that the tool ignores": (record([A, B, call("c", text="Flammable")]), None, "wrong_decision"),
    "prose that mattered": (record([A, B, call("c", "other", text="x")]), "wrong_argument", "wrong_argument"),
    "a wrong number, by luck harmless": (
        record([A, call("b", amount=5), C]),
        "wrong_argument",
        "wrong_decision",
    ),
    "another task's id": (record([call("a", "other", id="T-2"), B, C]), "wrong_argument", "wrong_argument"),
    "a refused argument": (record([failed(call("a", id="?")), B, C]), "wrong_argument", "wrong_argument"),
    "a later step first": (record([A, C, B]), "wrong_order", "wrong_decision"),
    "a skipped tool": (record([A, C]), "skipped_tool", "skipped_tool"),
    "the first breach counts": (record([call("a", "x", id="?")]), "wrong_argument", "wrong_argument"),
    "no retry": (record([failed(A), B, C]), "failed_call", "failed_call"),
    "a call that must fail": (record([NO_RECORD], [[NO_RECORD]]), None, "wrong_decision"),
    "which must still be made": (record([], [[NO_RECORD]]), "skipped_tool", "skipped_tool"),
    "and reach the tool": (record([failed(A, fault="timeout")], [[NO_RECORD]]), "failed_call", "failed_call"),
    "one owner of two": (record([A], [[A, call("a", "s", id="T-9")]]), "skipped_tool", "skipped_tool"),
    "a result already known": (record([A, B], [[A], [B], [A]]), None, "wrong_decision"),
    "nothing expected": (record([], [[]]), None, "wrong_decision"),
    "out of turns": (record([A], status="max_turns"), "skipped_tool", "no_answer"),
    "an unwinnable task": (record([A, B, C], winnable=False), None, "benchmark_defect"),
    "right by luck": (record([], correct=True), "skipped_tool", None),
}


def test_each_trial_gets_its_breach_and_its_cause():
    records = [case[0] | {"task_id": name} for name, case in CASES.items()]
    frame = load_trials(write_trials(records)).frame.fillna({"strict_miss": "", "cause": ""})
    found = {row.task_id: (row.strict_miss or None, row.cause or None) for row in frame.itertuples()}
    assert found == {name: case[1:] for name, case in CASES.items()}


def test_the_tables_count_them():
    records = [record([A, B, C], task=1, correct=True), record([A, B, C], task=2), record([A, C, B], task=3)]
    records += [record([], task=4), record([], task=5, status="error")]
    assert_has(
        rows(records, "strict")[0], strict_adherence=2 / 4, strict_tsr=1 / 4, wrong_order=1, skipped_tool=1
    )
    assert_has(rows(records, "causes")[0], failed=3, wrong_decision=2, skipped_tool=1, no_answer=0, errors=1)


def test_names_alone_prove_a_skipped_tool_and_nothing_more():
    records = [trial(1, correct=False, called="a"), trial(2, correct=False)]
    assert_has(rows(records, "causes")[0], skipped_tool=1, unknown=1, wrong_decision=0)
    assert_has(rows(records, "strict")[0], strict_adherence=None, skipped_tool=None)


@pytest.mark.parametrize("mode", ["prompt", "mcp"])
def test_the_reference_executor_is_strictly_adherent(cli, mode):
    assert cli("run --model reference --domain all --limit 2 --out run --mode", mode).status == 0
    (row,) = table(cli, "run", "summary")
    assert (row["strict_adherence"], row["branch_consistency"], row["scripted"]) == (1, 1, True)
