"""Seeded tool faults, and their table."""

import asyncio
import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from sopeval import Dataset, tool
from sopeval.core.events import Trajectory
from sopeval.core.records import FAULT_KINDS, ExpectedStep, ToolCall
from sopeval.domain.tools.environment import Environment, FaultyTools
from sopeval.sop.judging.judge import Judge
from sopeval.sop.judging.paths import Expectation
from sopeval.sop.parser import parse_sop
from tests.support.runs import table, trial, trials, write_trials


@tool
def look(name: str):
    return {"size": 3, "parts": [{"colour": "red"}]}


def results(rates, calls, seed="s"):
    tools = FaultyTools(Environment({"look": look}, Dataset([])), rates, seed)

    async def work():
        return [await tools.call("look", arguments) for arguments in calls]

    return asyncio.run(work())


def test_each_kind_comes_at_its_rate_and_in_its_form():
    met = results(dict(zip(FAULT_KINDS, [0.1, 0.2, 0.3, 0.1], strict=True)), [{"name": "a"}] * 2000)
    shares = {kind: count / 2000 for kind, count in Counter(result.fault for result in met).items()}
    assert shares == pytest.approx(
        {"timeout": 0.1, "rate_limit": 0.2, "renamed": 0.3, "empty": 0.1, None: 0.3}, abs=0.03
    )
    by_kind = {result.fault: result for result in met}
    assert "timed out" in by_kind["timeout"].error and "429" in by_kind["rate_limit"].error
    assert json.loads(by_kind["renamed"].text) == {"size_v2": 3, "parts_v2": [{"colour_v2": "red"}]}
    assert (by_kind["empty"].text, by_kind["empty"].ok) == ("{}", True)


def test_a_models_own_slips_do_not_shift_the_faults_but_the_seed_does():
    def kinds(calls, seed="s"):
        return [result.fault for result in results({"empty": 0.5}, calls, seed) if result.ok]

    good = [{"name": "a"}]
    assert kinds(good * 30) == kinds([{}, *good] * 30) != kinds(good * 30, "t")


def test_a_task_meets_the_same_faults_in_every_mode_and_retries_recover(cli):
    modes = "--mode prompt --mode mcp --mode mcp-verified --mode mcp-scoped --mode chunked"
    assert (
        cli(
            f"run --model reference {modes} --fault timeout=0.2 --fault rate_limit=0.1 --limit 12 --out run"
        ).status
        == 0
    )
    met = defaultdict(set)
    for record in trials():
        met[record["task_id"]].add(tuple((call["name"], call["fault"]) for call in record["tool_calls"]))
    assert {len(sequences) for sequences in met.values()} == {1}
    rows = [row for row in table(cli, "run", "faults") if row["fault"] == "ALL"]
    assert len(rows) == 5 and all(row["trials"] > 5 and row["recovery"] > 0.7 for row in rows)


def test_spoiled_results_are_the_models_problem_and_never_an_error(cli):
    faults = " ".join(f"--fault {kind}=0.15" for kind in FAULT_KINDS)
    modes = "--mode prompt --mode mcp-scoped"
    cli(f"run --model reference --domain all {modes} {faults} --limit 5 --no-floors --out run")
    assert [record["error"] for record in trials() if record["status"] == "error"] == []


def test_the_table_tells_recovery_from_answers_without_evidence(cli):
    def made(name, fault=None, **arguments):
        return {"name": name, "arguments": arguments, "fault": fault, "ok": fault != "timeout"}

    twice = [{"step": 1, "outputs": {}, "tool_calls": [made("a", n=1), made("a", n=2)]}]
    records = [
        trial("recovered", called=[made("a", "timeout"), made("a"), made("b")]),
        trial("guessed", called=[made("a", "timeout"), made("b")]),
        trial("gave up", correct=False, called=[made("a", "timeout")], status="no_answer"),
        trial(
            "one of two",
            correct=False,
            called=[made("a", n=1), made("a", "empty", n=2)],
            expected_steps=twice,
        ),
        trial("renamed", called=[made("a", "renamed"), made("b")]),
        trial("needless tool", called=[made("z", "timeout"), made("a"), made("b")]),
        trial("untouched"),
    ]
    names = [
        "trials",
        "lost",
        "recovery",
        "without_evidence",
        "answered_without_evidence",
        "correct_without_evidence",
    ]
    assert {
        row["fault"]: [row[name] for name in names] for row in table(cli, write_trials(records), "faults")
    } == {
        "timeout": [3, 3, 1 / 3, 2, 0.5, 0.5],
        "empty": [1, 1, 0, 1, 1, 0],
        "renamed": [1, 0, None, 0, None, None],
        "ALL": [5, 4, 0.25, 3, 2 / 3, 1 / 3],
    }
    assert table(cli, write_trials(records[-1:]), "faults") == []


def test_an_agent_that_follows_the_sops_line_for_an_injected_fault_breaks_nothing():
    text = "---\nlanguage: 2\n---\n### 1. Pay\n**Tools:** `refund`\n\n**Next:**\n"
    text += "- If `refund` did not fail, finish.\n\n### 2. Escalate\n**Tools:** `escalate`\n"
    judge = Judge(parse_sop(text, Path("s.sop.md")), writes=["refund", "escalate"])
    expected = Expectation(["refund"], [ExpectedStep(step=1, tool_calls=[ToolCall(name="refund")])])
    calls = [ToolCall(name="refund", ok=False, error="429", fault="rate_limit"), ToolCall(name="escalate")]
    judged = judge.judge(Trajectory(events=calls), expected)
    assert not judged.violations and judged.breach == "failed_call"
