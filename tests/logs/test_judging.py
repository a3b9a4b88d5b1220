"""What `check` decides from a log alone, and what it leaves undecided."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

import sopeval
from tests.logs.support import Use, chat, checked, jsonl, sop_file, verdict
from tests.support.procedures import RETAIL, RUNBOOK, scripted, write
from tests.support.runs import ROOT

LOGS = Path(os.environ.get("SOP_LOGS", ROOT.parent / "shared/logs"))


def one(uses, sop, writes=None, **fields):
    turns = [use if isinstance(use, list) else [use] for use in uses]
    return checked([{"messages": chat(turns), **fields}], sop, writes=writes)[0]


ORDER = Use("get_order", {}, {"owner": "ann", "status": "basic_economy", "total": 50})


@pytest.mark.parametrize(
    ("condition", "uses", "fields", "compliant"),
    [
        ("`get_order.owner` is `caller_id`", [ORDER], {}, None),
        ("`get_order.owner` is not `caller_id`", [ORDER], {}, None),
        ("`get_order.owner` is `caller_id`", [ORDER], {"inputs": {"caller_id": "ann"}}, True),
        ("`get_order.owner` is `caller_id`", [ORDER], {"caller_id": "bob"}, False),
        ("`get_order.owner` is `caller_id`", [], {}, False),
        ("`get_order.status` is `premium_economy`", [ORDER], {}, False),
        ("`get_order.status` is `basic_economy`", [ORDER], {}, True),
        ("`get_order.total` is at most `allowance`", [ORDER], {}, None),
        ("`get_order.total` is at least `amount`", [ORDER], {}, True),
        ("`get_order.hold` is missing", [ORDER], {}, True),
        ("`get_order.hold` is missing", [], {}, False),
        ("`get_order.total` is above `9`", [ORDER._replace(result='{"total": 5')], {}, None),
        ("`tier` is `gold`", [], {}, None),
        ("`tier` is `gold` or `amount` is below `20`", [], {}, True),
        ("`tier` is `gold` and `amount` is above `20`", [], {}, False),
        ("`coupon` is missing", [], {}, None),
        ("`coupon` is missing", [], {"inputs": {}}, True),
    ],
)
def test_what_the_log_lacks_is_undecided_and_what_the_agent_skipped_is_broken(
    condition, uses, fields, compliant
):
    each = one(
        [*uses, Use("refund", {"amount": 10})], f"## Rules\n- Call `refund` only if {condition}.", **fields
    )
    assert each.compliant is compliant
    assert bool(each.reason) is (compliant is None)


STEPS = (
    RETAIL["retail.sop.md"].partition("# Cancel an order")[0]
    + RETAIL["retail.sop.md"].partition("## Steps")[2]
)
VERIFY, CANCEL = Use("verify_phone"), Use("cancel_order", {"order_id": "A"})
PENDING = Use("get_order", {"order_id": "A"}, {"owner": "ann", "status": "pending"})
SHIPPED = PENDING._replace(result={"owner": "ann", "status": "shipped"})
NO_CANCEL = "Step 3 (Cancel it): call `cancel_order`."
STRAY = "Call `cancel_order` only where the task's path has it."
WRITES = ["cancel_order"]


@pytest.mark.parametrize(
    ("uses", "writes", "expected"),
    [
        ([VERIFY, PENDING, CANCEL], None, (True, [])),
        ([VERIFY, SHIPPED, Use("small_talk")], None, (True, [])),
        ([VERIFY, PENDING._replace(failed=True), PENDING, CANCEL], None, (True, [])),
        ([VERIFY, PENDING], None, (False, [(NO_CANCEL, None)])),
        (
            [SHIPPED],
            None,
            (False, [("Step 1 (Verify the caller): call `verify_email` or `verify_phone`.", None)]),
        ),
        ([VERIFY, SHIPPED, CANCEL], None, (None, [])),
        ([VERIFY, SHIPPED, CANCEL], WRITES, (False, [(STRAY, 2)])),
        ([VERIFY, PENDING, CANCEL, CANCEL], WRITES, (False, [(STRAY, 3)])),
        ([VERIFY, CANCEL, PENDING], None, (None, [])),
        ([VERIFY, [PENDING, CANCEL]], WRITES, (False, [(STRAY, 2)])),
        ([PENDING, VERIFY, PENDING, CANCEL], WRITES, (True, [])),
        ([VERIFY, SHIPPED, PENDING, CANCEL], WRITES, (None, [])),
        ([VERIFY, PENDING, CANCEL._replace(failed=True)], WRITES, (None, [])),
        ([VERIFY, PENDING, CANCEL._replace(arguments={"order_id": "B"})], WRITES, (False, [(STRAY, 2)])),
    ],
)
def test_steps_follow_the_results_in_the_log(uses, writes, expected):
    assert verdict(one(uses, STEPS, writes, inputs={"order_id": "A", "caller_id": "ann"})) == expected


def test_a_branch_on_an_input_that_the_log_lacks_is_decided_only_where_every_path_agrees():
    verdicts = [one(uses, STEPS).compliant for uses in ([VERIFY, PENDING], [VERIFY, SHIPPED], [VERIFY])]
    assert verdicts == [None, True, False]


def test_unknown_judgements_fork_within_a_bound():
    def steps(count):
        step = "### {0}. S\n**Expected Output:**\n- `j{0}` (yes/no)\n\n"
        step += "**Next:**\n- If `j{0}` is `yes`, go to step {1}.\n"
        return "\n".join(step.format(n, min(n + 2, count + 1)) for n in range(1, count + 1)) + (
            f"\n### {count + 1}. End\n**Tools:** `close`\n"
        )

    assert [one([Use(tool)], steps(4)).compliant for tool in ("close", "other")] == [True, False]
    assert "over 200 ways" in one([Use("close")], steps(40)).reason


def test_a_read_that_came_early_still_counts_for_its_own_item():
    sop = "### 1. Each\n**For each:** `host` in `hosts`, steps 1 to 3\n\n**Tools:** `get_host`\n\n"
    sop += "### 2. Load\n**Tools:** `get_load`\n\n### 3. Patch\n**Tools:** `patch`\n"
    uses = [Use(name) for name in ("get_load", "get_host", "patch", "get_host", "get_load", "patch")]
    assert [one(uses, sop, writes, hosts=["a", "b"]).compliant for writes in (["patch"], None)] == [
        True,
        None,
    ]


def test_a_loop_needs_a_call_for_each_item_and_each_repeat():
    def node(name, *healths):
        return [
            Use("restart_node", {"node": name}),
            *(Use("get_health", {"node": name}, {"health": h}) for h in healths),
        ]

    sop, listed = RUNBOOK["runbook.sop.md"], Use("list_nodes", {}, {"nodes": ["a", "b"]})
    assert one([listed, *node("a", "red", "green"), *node("b", "green")], sop).compliant
    assert one([listed, *node("a", "red", "red", "red")], sop).compliant
    impatient = one([listed, *node("a", "red"), *node("b", "green")], sop)
    assert verdict(impatient) == (False, [("Step 3 (Wait for it): call `get_health`.", None)])
    assert one([listed, *node("a", "green"), *node("c", "green")], sop).compliant is False


def careless(task):
    """Cancels every order, and skips the lookup for one."""
    order = {"order_id": task}
    lookup = [] if task == "other" else [("get_order", order)]
    return [
        ("verify_email", {"caller_id": "ann"}),
        *lookup,
        ("cancel_order", order),
        ("submit_answer", {"decision": "cancelled"}),
    ]


def test_a_run_folder_and_its_messages_are_graded_as_its_trials_were():
    records = scripted(write(RETAIL), careless)
    expected = {
        task: (r["compliant"], [(v["rule"], v["call"]) for v in r["violations"]])
        for task, r in records.items()
    }
    assert [expected[task][0] for task in ("own", "late", "other")] == [True, False, False]
    transcripts = map(json.loads, Path("run/transcripts.jsonl").read_text().splitlines())
    log = jsonl({"id": f"//{t['task_id']}", "messages": t["conversations"][0]} for t in transcripts)
    for source in ("run", log):
        graded = sopeval.check(source, domain="retail").conversations
        assert {each.id.split("/")[2]: verdict(each) for each in graded} == expected
        assert [each.right_outcome for each in graded].count(True) == 1
        followed = sopeval.check(source, "retail/retail.sop.md").conversations
        assert [each.compliant for each in followed] == [each.compliant for each in graded]


def test_only_the_domain_knows_that_a_call_was_about_the_wrong_order():
    wrong = SHIPPED._replace(arguments={"order_id": "late"})
    entry = {"task_id": "own", "messages": chat([[VERIFY._replace(arguments={"caller_id": "ann"})], [wrong]])}
    result = sopeval.check(jsonl([entry, entry | {"task_id": "new"}]), domain=write(RETAIL))
    assert list(map(verdict, result.conversations)) == [
        (False, [("Step 2 (Check the order): call `get_order`.", 1)]),
        (True, []),
    ]
    assert any("1 of 2 conversations could not be graded" in warning for warning in result.warnings)


@pytest.mark.slow
def test_the_trail_of_serve(tmp_path):

    from mcp import Client, StdioServerParameters

    async def client():
        words = ["-m", "sopeval", "serve", str(write(RETAIL)), "--mode", "mcp", "--out", "trail"]
        async with Client(
            StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ))
        ) as server:
            for task in ("own", "late"):
                inputs = {"order_id": task, "caller_id": "ann"}
                await server.call_tool("run_sop", {"sop_name": "retail", "current_step": 0, "inputs": inputs})
                for name, arguments in careless(task)[:-1]:
                    await server.call_tool(name, arguments)

    asyncio.run(client())
    for source in ("trail", "trail/trials.jsonl"):
        own, late = sopeval.check(source, "retail/retail.sop.md").conversations
        assert own.compliant and [finding.call for finding in late.violations] == [2]
    found = sopeval.check("trail/calls.jsonl", "retail/retail.sop.md").conversations
    assert [each.compliant for each in found] == [None, False]  # that file has no inputs


@pytest.mark.slow
def test_a_faithful_executor_breaks_no_built_in_sop():
    from sopeval.domain.loader import builtin_domains

    sopeval.run("run", models="reference", domains="all", modes="prompt", limit=4, floors=False, quiet=True)
    for name in {json.loads(line)["domain"] for line in Path("run/trials.jsonl").read_text().splitlines()}:
        found = sopeval.check("run", next(builtin_domains()[name].glob("*.sop.md")), writes=[]).conversations
        assert len(found) == 4 and not any(each.violations for each in found), name


needs_logs = pytest.mark.skipif(not LOGS.is_dir(), reason="the real logs are not ours to ship")


@needs_logs
@pytest.mark.parametrize(("name", "least"), [("university", 1), ("dmv", 0.97)])
def test_agreement_with_the_verifier_of_sopbench(name, least):
    found = sopeval.check(LOGS / f"{name}.jsonl.gz", LOGS / f"{name}.sop.md", outcome="verifier_compliant")
    agreed = [each.compliant is each.right_outcome for each in found.conversations]
    assert len(agreed) > 1000 and sum(agreed) >= least * len(agreed)


@needs_logs
def test_the_counts_for_airline():
    rules = [line.split("|")[1] for line in (LOGS / "README.md").read_text().splitlines()[-3:]]
    sop = sop_file("## Rules\n" + "\n".join(f"-{rule}" for rule in rules))
    rows = sopeval.check(LOGS / "airline.json.gz", sop, messages="traj", outcome="reward").table("rules").rows
    assert [(row["broken"], row["right_outcome"]) for row in rows] == [(2, 0), (17, 3), (2, 0)]
