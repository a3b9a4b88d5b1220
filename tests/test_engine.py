"""Everything that follows an SOP agrees on what it means."""

import asyncio
import json
import operator
import shutil
from pathlib import Path
from random import Random

import pytest
from mcp import Client

import sopeval
from sopeval.core.records import ToolCall
from sopeval.core.store.reader import read_transcript
from sopeval.runner.step_server.audit_log import Trail
from sopeval.runner.step_server.catalog import load_catalog
from sopeval.runner.step_server.mcp import make_server
from sopeval.runner.step_server.service import Service
from sopeval.sop.conditions import UNKNOWN
from sopeval.sop.engine import advance, start
from sopeval.sop.graph import END, dataflow
from sopeval.sop.judging.guard import Guard
from sopeval.sop.model import Branch, Sop, Step
from sopeval.sop.monitor import Monitor
from tests.support.folders import append, edit, starter, task_set
from tests.support.procedures import STEP_MODES
from tests.support.runs import trials

TESTS = {
    "is below": operator.lt,
    "is above": operator.gt,
    "is at least": operator.ge,
    "is at most": operator.le,
}
TESTS |= {"is": operator.eq, "is not": operator.ne}


def random_domain(rng):
    """Write a random SOP with its tasks. Returns each task's path, worked out without the engine."""
    count, names, steps, text = rng.randint(1, 6), ["size"], [], ""
    config, rules = 'id_column = "id"\ninputs = ["id", "size"]\n', "import sopeval\nrules = sopeval.Rules()\n"
    for n in range(1, count + 1):
        outputs = [f"`v{n}` (number; from `read{n}`)"]
        config += f'[lookups.read{n}]\nreturns = ["v{n}"]\n'
        names.append(f"v{n}")
        if rng.random() < 0.4:
            outputs.append(f"`odd{n}` (number)")
            rules += f"@rules.output\ndef odd{n}(f): return f['v{n}'] and int(f['v{n}']) % 2\n"
            names.append(f"odd{n}")
        exits = []
        for place in range(rng.randint(0, 3)):
            tests = [
                (rng.choice(names), rng.choice(list(TESTS)), rng.randint(0, 3))
                for _ in range(rng.randint(1, 2))
            ]
            exits.append(
                (tests, rng.randint(n + 1, count) if n < count and rng.random() < 0.6 else f"end{n}x{place}")
            )
        if n == count:
            exits.append(([], "last"))
            outputs.append("`result` (text; answer)")
        rng.shuffle(outputs)
        steps.append(exits)
        text += f"### {n}. Step\n**Tools:** `read{n}`\n\n**Expected Output:**\n"
        text += "".join(f"- {output}\n" for output in outputs) + "\n**Next:**\n"
        for tests, to in exits:
            condition = " and ".join(f"`{name}` {test} `{value}`" for name, test, value in tests)
            action = f"go to step {to}" if isinstance(to, int) else f"finish with `result` = `{to}`"
            text += f"- {f'If {condition}' if tests else 'Otherwise'}, {action}.\n"

    def holds(known, name, test, value):
        can_test = name in known and (known[name] is not None or test in ("is", "is not"))
        return can_test and TESTS[test](known[name], value)

    rows, paths = [], {}
    for task in map(str, range(1, 4)):
        row = {f"v{n}": rng.choice([0, 1, 2, 3, None]) for n in range(1, count + 1)}
        known, at, paths[task] = {"size": rng.randint(0, 3)}, 1, []
        while isinstance(at, int):
            paths[task].append(at)
            known[f"v{at}"] = value = row[f"v{at}"]
            known[f"odd{at}"] = value and value % 2
            at = next((to for tests, to in steps[at - 1] if all(holds(known, *t) for t in tests)), at + 1)
        rows.append(row | {"id": task, "size": known["size"], "result": at})
    Path("random").mkdir()
    files = {"domain.toml": config, "rules.py": rules, "random.sop.md": text}
    for name, content in (files | {"tasks.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}).items():
        Path("random", name).write_text(content)
    return paths


@pytest.mark.parametrize("seed", range(20))
def test_the_expected_path_reference_the_server_and_the_monitor_agree(seed):
    paths = random_domain(Random(seed))
    frame = sopeval.run(
        "run", models="reference", domains="random", modes=STEP_MODES, lint=False, quiet=True
    ).frame
    assert len(frame) == 3 * len(STEP_MODES) and frame["correct"].all() and frame["strict"].all()
    domain = task_set("random").domain
    for record in trials():
        path = paths[record["task_id"]]
        assert record["winnable"] and [step["step"] for step in record["expected_steps"]] == path
        assert [call["name"] for call in record["tool_calls"]] == [f"read{n}" for n in path]
        done = [step for step in record["steps"] if step["step_output"] not in ("skipped", None)]
        if not record["mode"].startswith("mcp"):
            continue
        if record["mode"] == "mcp-fresh":  # its last step ends with the answer, and has no report
            assert [step["step"] for step in record["steps"]] == path
            continue
        assert [step["step"] for step in done] == path and not any(step["refusals"] for step in done)
        transcript = read_transcript(Path("run"), record["transcript_at"])
        monitor = Monitor(Guard(domain.judge, transcript.inputs))
        for step, call, result in zip(done, record["tool_calls"], transcript.results, strict=True):
            monitor.observe(ToolCall(**call, result=result))
            monitor.close(step["step_output"], fill=True)
        assert [visit.step.number for visit in monitor.progress.path] == path
        assert (monitor.progress.step, monitor.progress.answer) == (None, record["expected"])


def scores(folder="refunds", **settings):
    frame = sopeval.run(
        "run", models="reference", domains=folder, modes=STEP_MODES, quiet=True, **settings
    ).frame
    return set(frame.groupby(["domain", "mode"])["correct"].mean())


def test_an_answer_may_be_declared_before_the_output_that_a_next_line_tests():
    risk, path = "- `risk` (number; from `get_risk`)\n", starter() / "refunds.sop.md"
    edit(path, risk, "")
    edit(path, "reject; answer)\n", f"reject; answer)\n{risk}")
    assert scores() == {1.0}


def test_a_copied_domain_keeps_its_own_rules():
    for name, answer in (("first", "a"), ("second", "b")):
        Path(name).mkdir()
        Path(name, "same.sop.md").write_text("### 1. Decide\n**Expected Output:**\n- `pick` (text; answer)\n")
        Path(name, "domain.toml").write_text('id_column = "id"\ninputs = ["id"]\n')
        Path(name, "tasks.csv").write_text(f"id,pick\n1,{answer}\n")
        rule = f"import sopeval\nrules = sopeval.Rules()\n@rules.output\ndef pick(_): return {answer!r}\n"
        Path(name, "rules.py").write_text(rule)
    assert scores(["first", "second"]) == {1.0}


def test_the_turn_limit_leaves_room_for_a_call_for_each_item():
    rule = (
        "import sopeval\nrules = sopeval.Rules()\n@rules.calls('get_risk')\ndef many(_): return [{}] * 20\n"
    )
    (starter() / "rules.py").write_text(rule)
    sopeval.run("run", models="reference", domains="refunds", modes=["prompt", "mcp"], limit=4, quiet=True)
    assert all(record["correct"] for record in trials())
    assert max(len(record["tool_calls"]) for record in trials()) == 21


SCRIBBLE = """

@tool
def scribble(data: Dataset) -> list[str]:
    "Write on rows, however they are reached."
    rows = [data.current, data.rows[-1], data.find("order_id", data.rows[1]["order_id"]), *data.rows[2:4]]
    seen = [row["status"] for row in rows]
    for row in rows:
        row["status"] = "scribbled"
    return seen
"""


def test_what_a_tool_writes_to_a_row_lasts_for_its_trial_and_no_longer():
    append(starter() / "tools.py", SCRIBBLE)
    tasks = task_set()
    one, other = (tasks.tools_for(tasks.tasks[0]) for _ in range(2))
    first = one.run("scribble", {})
    assert "scribbled" not in first and set(one.run("scribble", {})) == {"scribbled"}
    assert one.run("get_order", {"order_id": tasks.tasks[0].id})["status"] == "scribbled"
    assert other.run("scribble", {}) == first and tasks.tasks[0].row["status"] == first[0]


def served(mode, *calls):
    """The replies of a server of `refunds` to a real client."""

    async def talk():
        with Trail(Path("trail")) as trail:
            service = Service(load_catalog(["refunds"], None, None), mode, trail, 60, one_client=True)
            async with Client(make_server(service)) as client:
                return [(await client.call_tool(name, given)).content[-1].text for name, given in calls]

    shutil.rmtree("trail", ignore_errors=True)
    return asyncio.run(talk())


def step(number, output="", **more):
    return "run_sop", {"sop_name": "refunds", "current_step": number, "step_output": output} | more


@pytest.mark.parametrize("mode", ["mcp-verified", "mcp-scoped"])
@pytest.mark.parametrize("amount", ["$1,200", "1,200", "1200 USD"])
def test_a_server_takes_no_branch_on_an_input_that_is_no_plain_number(mode, amount):
    starter()
    (reply,) = served(mode, step(0, inputs={"amount": amount}))
    assert "compares `amount` with a number" in reply and "plain number" in reply


def test_the_agent_reads_a_result_that_is_no_plain_number_and_the_server_checks_its_reading():
    starter()
    Path("refunds/tools.py").write_text('def get_risk(customer_id: str):\n    return {"risk": "$1,200.50"}\n')
    Path("refunds/refunds.sop.md").write_text(
        "### 1. Look\n**Tools:** `get_risk`\n\n**Expected Output:**\n- `risk` (number; from `get_risk`)\n\n"
        "**Next:**\n- If `risk` is above `70`, finish with `decision` = `reject`.\n\n"
        "### 2. Pay\n**Expected Output:**\n- `decision` (text; answer)\n"
    )
    reports = [step(1, json.dumps({"risk": risk})) for risk in ("$1,200.50", 12, 1200.5)]
    _, result, copied, wrong, right = served(
        "mcp-scoped", step(0), ("get_risk", {"customer_id": "c"}), *reports
    )
    assert "open_step" not in result and "plain number" in copied and "does not agree" in wrong
    assert json.loads(right)["facts"] == {"risk": 1200.5, "decision": "reject"}


def test_absent_null_and_unknown_are_three_things():
    sop = task_set(starter()).domain.sop

    def answers(**inputs):
        (second,) = advance(sop, start(sop, inputs), {"status": "paid"})
        return [end.answer["decision"] for end in advance(sop, second, {"risk": 1})]

    assert answers() == answers(amount=None) == ["refund"]
    assert answers(amount=UNKNOWN) == ["review", "refund"]


def test_dataflow_goes_round_a_cycle():
    back = (Branch((), 2, (), 0),)
    sop = Sop("s", 1, "", tuple(Step(n, "", "", (), (), back if n == 3 else (), 0) for n in (1, 2, 3, 4)))
    seen = dataflow(sop, frozenset(), lambda step, _, before: before | {step.number}, frozenset.union)
    assert seen == {1: set(), 2: {1, 2, 3}, 3: {1, 2, 3}} and END not in seen
