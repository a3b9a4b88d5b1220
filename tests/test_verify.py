"""What a verifying run accepts and refuses."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sopeval import BadCall, Dataset, ToolError, tool
from sopeval.domain.tools.environment import Environment
from sopeval.runner.step_server.delivery import RECENT_FACTS
from sopeval.runner.step_server.session import POLICIES, RETRIES, StepSession
from sopeval.sop.parser import parse_sop
from sopeval.sop.step_report import as_declared, is_of_type, read_report

SOP = parse_sop(
    """\
### 1. Look
**Tools:** `get_order`

**Expected Output:**
- `status` (one of: paid, unpaid, part paid; from `get_order.state`)
- `total` (number; from `get_order`)

**Next:**
- If `status` is `unpaid`, finish with `decision` = `reject`.
- If `total` is below `10`, go to step 3.

### 2. Judge
You may set the status to `held`.

**Tools:** `note`

**Expected Output:**
- `is_risky` (yes/no)

### 3. Decide
**Expected Output:**
- `decision` (one of: refund, reject; answer)
""",
    Path("s.sop.md"),
)
ORDERS = {"A": ("paid", 1250.5), "B": ("unpaid", 20), "C": ("paid", 5), "D": ("paid", 17.2878972)}
both = pytest.mark.parametrize("kind", ["mcp-verified", "mcp-scoped"])


@tool
def get_order(order_id: str, region: int = 0):
    if order_id == "down":
        raise ToolError("The store is down.")
    if order_id == "drifted":
        return {"state_v2": "paid", "total_v2": 30}
    if order_id not in ORDERS:
        raise BadCall("No such order.")
    return dict(zip(("state", "total"), ORDERS[order_id], strict=True))


@tool
def note(order_id: str, status: str):
    return "noted"


class Agent:
    def __init__(self, kind, order="A", sop=SOP):
        tools = Environment({"get_order": get_order, "note": note}, Dataset([]))
        self.run, self.order = StepSession(sop, tools, POLICIES[kind], {"order_id": order}, "order_id"), order
        self.report(0, "")

    def call(self, name, **arguments):
        return asyncio.run(self.run.call(name, arguments))

    def look(self):
        assert "this task" not in self.call("get_order", order_id=self.order).text
        return self

    def report(self, step, output):
        return self.call("run_sop", sop_name="s", current_step=step, step_output=output)


@pytest.mark.parametrize(
    "text",
    [
        '{"status": "paid", "total": 1250.5}',
        "{'Status': 'PAID', 'total': '1250.50'}",
        'Here it is:\n```json\n{"result": {"state": "paid", "total": 1250.5}}\n```',
        "status: paid, total: 1250.5",
        "- **status**: `paid`\n- **total**: $1,250.50",
        "total=1250.5; status=paid (settled)",
        "The status is paid and the total is 1250.5 dollars.",
    ],
)
def test_a_report_may_take_any_usual_form(text):
    assert Agent("mcp-verified").look().report(1, text).ok


@both
@pytest.mark.parametrize(
    "text",
    [
        '{"status": "part paid", "total": 1250.5}',
        "status: unpaid, total: 1250.5",
        "status: paid or unpaid, total: 1250.5",
        "The status is not paid. total: 1250.5",
        "status: paid, total: 1250",
        '{"status": null, "total": 1250.5}',
    ],
)
def test_a_value_that_the_tool_did_not_return_is_refused_without_naming_the_right_one(kind, text):
    agent = Agent(kind).look()
    reason = agent.report(1, text).error
    assert "does not agree" in reason
    assert "paid" not in reason and "1250" not in reason
    assert (agent.run.due, agent.run.steps[0].refusals) == (1, [reason])


def test_only_a_scoped_run_fills_in_what_the_results_hold():
    assert "no value for: status, total" in Agent("mcp-verified").look().report(1, "done").error
    reply = json.loads(Agent("mcp-scoped").look().report(1, "done").text)
    assert (reply["facts"], reply["tools"]) == ({"status": "paid", "total": 1250.5}, ["note"])


@both
@pytest.mark.parametrize("arguments", [None, {}, {"order_id": "B"}, {"order_id": "A", "region": "north"}])
def test_no_call_a_bad_call_or_another_tasks_call_is_no_evidence(kind, arguments):
    agent = Agent(kind)
    assert arguments is None or not agent.call("get_order", **arguments).ok
    assert "needs a successful call to get_order" in agent.report(1, "status: null, total: null").error


@both
@pytest.mark.parametrize("order", ["down", "unknown to the tool"])
def test_a_blameless_failure_lets_the_step_pass_with_null_only(kind, order):
    agent = Agent(kind, order).look()
    assert "gave no result" in agent.report(1, "status: paid, total: 1").error
    assert agent.report(1, "status: null, total: None").ok


@both
def test_a_renamed_field_may_be_read_but_not_made_up(kind):
    agent = Agent(kind, "drifted").look()
    assert not agent.report(1, "status: unpaid, total: 30").ok
    assert agent.report(1, "status: paid, total: 30").ok


@both
def test_retries_are_bounded_and_renewed_at_each_step(kind):
    agent = Agent(kind).look()
    for _ in range(RETRIES):
        assert not agent.report(1, "status: unpaid, total: 0").ok
    assert agent.report(1, "status: paid, total: 1250.5").ok
    errors = [agent.report(2, "yes").error for _ in range(RETRIES + 1)]
    assert ["No retries" in error for error in errors] == [False] * RETRIES + [True]
    assert "over" in agent.call("note", order_id="A", status="paid").error


@both
def test_an_argument_that_contradicts_an_earlier_step_is_questioned_once(kind):
    agent = Agent(kind).look()
    agent.report(1, "status: paid, total: 1250.5")
    assert agent.call("note", order_id="A", status="held").ok
    assert "step 1 gave" in agent.call("note", order_id="A", status="unpaid").error
    assert agent.call("note", order_id="A", status="unpaid").ok


@both
def test_a_judgement_is_checked_for_its_type_alone(kind):
    for verdict in ("yes", "false"):
        agent = Agent(kind).look()
        agent.report(1, "status: paid, total: 1250.5")
        agent.call("note", order_id="A", status="paid")
        assert agent.report(2, {"is_risky": "maybe"}).error == "is_risky must be yes/no."
        assert agent.report(2, verdict).ok


@both
def test_an_answer_waits_for_the_end_and_is_then_the_models_own(kind):
    agent = Agent(kind, "B")
    assert not agent.call("submit_answer", decision="reject").ok
    agent.look()
    assert "complete" in agent.report(1, "status: unpaid, total: 20").text
    assert agent.call("submit_answer", decision="refund").ok
    assert agent.run.answer == {"decision": "refund"}


@pytest.mark.parametrize(("kind", "due"), [("mcp-verified", 2), ("mcp-scoped", 3)])
def test_only_a_scoped_run_jumps(kind, due):
    agent = Agent(kind, "C").look()
    reply = agent.report(1, "status: paid, total: 5")
    assert (agent.run.due, agent.report(1, "again")) == (due, reply)
    assert not agent.call("note", order_id="C", status="paid").ok


def test_a_call_ahead_of_its_step_counts_when_verified_and_is_refused_when_scoped():
    assert "does not use note" in Agent("mcp-scoped").call("note", order_id="A", status="paid").error
    for status, counts in [("paid", True), ("unpaid", False)]:
        agent = Agent("mcp-verified").look()
        agent.call("note", order_id="A", status=status)
        agent.report(1, "status: paid, total: 1250.5")
        assert agent.report(2, "no").ok == counts


def test_old_facts_are_kept_only_while_a_later_step_names_them():
    steps = [f"### {n}. S\n**Expected Output:**\n- `v{n}` (number)\n" for n in range(1, 101)]
    agent = Agent("mcp-scoped", sop=parse_sop("".join([*steps, "### 101. End\nUse v3."]), Path("s.sop.md")))
    for n in range(1, 101):
        reply = agent.report(n, str(n))
    assert json.loads(reply.text)["facts"] == {f"v{n}": n for n in [3, *range(101 - RECENT_FACTS, 101)]}


def test_a_step_that_declares_nothing_passes_on_its_results_and_words():
    agent = Agent(
        "mcp-scoped", "C", parse_sop("### 1. Look\nLook.\n### 2. Say\nSay.", Path("s.sop.md"))
    ).look()
    reply = json.loads(agent.report(1, "It is small.").text)
    assert reply["tools"] == ["get_order", "note"]
    assert reply["facts"] == {
        "step_1_results": [{"get_order": {"state": "paid", "total": 5}}],
        "step_1_output": "It is small.",
    }


OUTPUTS = [output for step in SOP.steps for output in step.outputs]
WORDS = [
    "status",
    "total",
    "is risky",
    ": ",
    " is ",
    "{",
    "}",
    "[",
    '"',
    "\n",
    ",",
    "paid",
    "1e999",
    "-",
    "$",
    "no",
]


QUOTED = (
    "- You MUST set is_risky to yes only if the total is high.\n- If `is_risky` is `yes`, go to step 3.\n"
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (f"Set `is_risky` to no.\n{QUOTED}", False),
        (f"So `is_risky` is set to `no`.\n{QUOTED}", False),
        (f"Call report_step with is_risky set to yes.\n{QUOTED}", True),
        (f'{QUOTED}{{"is_risky": true}}\nOn reflection:\n{{"is_risky": false}}', False),
        ("is_risky: yes, as it is when the total is high", True),
        ("is_risky is no because it only matters if the order is unpaid", False),
        (QUOTED, None),
        ("I will check whether is_risky is yes.", None),
        ("It is paid. Otherwise, is_risky = yes", None),
    ],
)
def test_a_rule_that_a_model_quotes_is_not_its_report(text, value):
    (output,) = SOP.steps[1].outputs
    found = read_report(text, [output])
    assert (as_declared(output, found["is_risky"]) if found else None) == value


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3)).map("".join), st.sampled_from(OUTPUTS))
def test_any_text_reads_as_values_that_json_can_hold(text, sole):
    found = read_report(text, OUTPUTS, sole)
    assert set(found) <= {output.name for output in OUTPUTS}
    fitting = [
        output for output in OUTPUTS if output.name in found and is_of_type(output, found[output.name])
    ]
    json.dumps([as_declared(output, found[output.name]) for output in fitting], allow_nan=False)


@both
def test_the_answer_is_taken_where_a_step_says_to_finish(kind):
    assert "get_order" in Agent(kind, "B").call("submit_answer", decision="reject").error
    agent = Agent(kind, "B").look()
    assert agent.call("submit_answer", decision="reject").ok and not agent.run.steps[0].refusals
    assert not Agent(kind, "A").look().call("submit_answer", decision="reject").ok


@both
@pytest.mark.parametrize(
    ("total", "is_taken"), [(17.29, True), ("17.3", True), (17.288, True), (17.28, False), (17, False)]
)
def test_a_rounded_number_is_taken_and_stands_for_the_exact_one(kind, total, is_taken):
    agent = Agent(kind, "D").look()
    result = agent.report(1, json.dumps({"status": "paid", "total": total}))
    assert result.ok == is_taken
    if is_taken:
        assert agent.run.monitor.progress.facts["total"] == 17.2878972
    else:
        assert "round it to at least one decimal" in result.error and "17" not in result.error


def test_a_fresh_run_takes_the_agents_word_for_its_outputs_and_its_next_step():
    agent = Agent("mcp-fresh", "B")
    assert "no value for: next_step" in agent.report(1, '{"status": "paid", "total": 1}').error
    assert "after step 1" in agent.report(1, '{"status": "paid", "total": 1, "next_step": 1}').error
    reply = json.loads(agent.report(1, '{"status": "unpaid", "total": 1, "next_step": 2}').text)
    assert (reply["open_step"], reply["tools"]) == (2, ["get_order", "note"])
    assert reply["facts"] == {"status": "unpaid", "total": 1} and not agent.run.shows_answer


def test_the_server_has_decided_once_its_facts_hold_an_answer_that_the_agent_did_not_give():
    agent = Agent("mcp-scoped", "B").look()
    assert not agent.run.shows_answer and agent.report(1, "{}").ok and agent.run.shows_answer
    agent = Agent("mcp-scoped", "C").look()
    assert agent.report(1, "{}").ok and agent.report(3, "refund").ok and not agent.run.shows_answer
