"""Rules, loops and state in traces, `diagnose`, `optimize`, the audit trail and shareable reports."""

import asyncio
import base64
import json
import re
import zlib
from operator import itemgetter
from pathlib import Path

import pytest

import sopeval
from sopeval.analysis.load import load_trials
from sopeval.analysis.report.trace import trace
from sopeval.core.store.reader import find_transcript
from sopeval.runner.step_server.audit_log import Trail
from sopeval.runner.step_server.catalog import load_catalog
from sopeval.runner.step_server.service import Service
from tests.support.endpoint import call, say
from tests.support.folders import edit
from tests.support.procedures import RETAIL, RUNBOOK, STEP_MODES, scripted, write
from tests.support.runs import assert_refused, read_jsonl, trials, write_trials
from tests.test_compliance import ONLY_IF, TRUTH, VERIFY, answer, cancel, look, report

AFTER = "After `restart_node`, call `get_health` with the same `node`."
VISITS = [(2, ""), (3, ""), (3, ", visit 2"), (3, ", visit 3")]
FACTS = json.dumps({"owner": "ann", "status": "pending"})


def restarting(order, outcome="done"):
    """Script an agent on every cluster. `Ra` restarts node a, `Ha` reads its health and `Wa` wipes it."""
    tools = {"R": "restart_node", "H": "get_health", "W": "wipe_node"}
    calls = [(tools[tool], {"node": node}) for tool, node in order.split()]
    return lambda cluster: [("list_nodes", {"cluster": cluster}), *calls, answer(outcome=outcome)]


def without_answer():
    folder = write(RETAIL)
    text = RETAIL["retail.sop.md"].partition("\n**Expected Output:**\n- `decision`")[0]
    (folder / "retail.sop.md").write_text(text.replace(" with `decision` = `denied`", ""))
    return folder


def shown(cli, flags):
    result = cli(f"show {flags}")
    assert result.status == 0, result.err
    return " ".join(result.out.split())


def blamed(cli, task):
    """Return the metric, and the step, cause, rule and words that one task's trial is put down to."""
    (found,) = json.loads(cli("diagnose run --format json --examples 9").out)
    return found["metric"], *next(
        (loss["step"], cause["cause"], cause["rule"], example["detail"])
        for loss in found["steps"]
        for cause in loss["causes"]
        for example in cause["examples"]
        if example["task_id"] == task
    )


def test_a_forbidden_cancellation_is_marked_and_blamed_on_its_rule(cli):
    scripted(write(RETAIL), lambda o: [VERIFY, look(o), cancel(o), answer(decision=TRUTH[o])])
    text, why = shown(cli, "run --task other"), "`get_order.owner` was bob (call 1) and `caller_id` was ann"
    assert "It is not compliant: broke a rule (violations: 1, prevented: 0)." in text
    assert f"x cancel_order [not prevented; breaks: {ONLY_IF} {why}]" in text
    assert "+ get_order [as expected; call 1]" in text
    assert 'x Final state: cancelled [differs] this trial left: ["other"] the SOP leaves: nothing' in text
    assert "It is compliant." in shown(cli, "run --task own")
    detail = f"it called cancel_order with order_id = other: {why}"
    assert blamed(cli, "other") == ("compliant_tsr", 3, "violation", ONLY_IF, detail)
    assert "2 of 3 trials failed" in cli("diagnose run").out


def test_a_cancellation_that_was_only_claimed_is_blamed_on_its_step(cli):
    by_phone = ("verify_phone", {"caller_id": "ann"})
    scripted(write(RETAIL), lambda o: [by_phone, look(o), answer(decision=TRUTH[o])])
    assert blamed(cli, "own")[1:] == (3, "skipped_tool", None, "it did not call cancel_order")
    assert "1 of 3 trials failed" in cli("diagnose run").out


@pytest.mark.parametrize(
    ("task", "order", "blame"),
    [
        (
            "calm",
            "Ra Rb Rc Ha Hb Hc",
            (2, "early_write", None, "node = b: `restart_node` came before `get_health` (call 4)"),
        ),
        ("calm", "Ra Ha", (2, "left_loop", None, "it did not call restart_node for node = b")),
        ("calm", "Ra Ha Rb Hb Rc", (3, "violation", AFTER, "node = c: `get_health` was not called after it")),
        ("calm", "Ra Ha Wa Rb Hb Rc Hc", (3, "violation", "Never call `wipe_node`.", "called wipe_node")),
        ("slow", "Ra Ha Ha Ha Rb Hb", (3, "left_loop", None, "get_health for node = b again")),
        ("sick", "Ra Ha Ha Rb Hb Hb Hb", (3, "wrong_branch", None, "where the SOP finishes")),
    ],
)
def test_a_restart_is_blamed_where_it_first_went_wrong(cli, task, order, blame):
    scripted(write(RUNBOOK), restarting(order))
    _, *found, detail = blamed(cli, task)
    assert tuple(found) == blame[:3] and blame[3] in detail


def test_a_trace_shows_an_unmet_after_rule_and_each_visit_that_was_left_out(cli):
    scripted(write(RUNBOOK), restarting("Ra Ha Ha Ha Rb"))
    text = shown(cli, "run --task slow")
    assert f"x restart_node [never followed up; breaks: {AFTER} `get_health` was not called after it]" in text
    assert text.count("x get_health [never called]") == 3


def test_a_loop_has_a_section_for_each_visit_in_every_mode_and_reference_is_never_blamed(cli):
    sopeval.run("run", models="reference", domains=str(write(RUNBOOK)), modes=STEP_MODES, quiet=True)
    loaded = load_trials("run")
    visits = [f"Step {step} for node = {node}{n}" for node in "ab" for step, n in VISITS]
    for _, trial in loaded.typed(loaded.frame[loaded.frame["mode"] != "planner"]):
        for talks in (find_transcript(trial, Path("run")).conversations, []):
            sections = trace(trial, talks)
            assert not [e for s in sections for e in s.events if e.mark in ("odd", "bad")], trial.key
            assert len({section.step for section in sections}) == len(sections)
            if trial.task_id == "slow":
                calling = [s.title for s in sections if [e.kind for e in s.events].count("call") == 1]
                assert calling == ["Step 1", *visits], trial.mode
    assert ": 0 of " in cli("diagnose run").out


def test_a_report_in_a_loop_is_held_only_to_its_own_visit(cli):
    """`chunked` has one report for the whole loop, and `mcp` also releases the steps that are passed over."""
    cli(
        "run --model reference --domain hard_claims --limit 3 --mode chunked --mode mcp --no-floors --out run"
    )
    loaded = load_trials("run")
    for _, trial in loaded.typed(loaded.frame):
        assert not [event for section in trace(trial, []) for event in section.events if event.mark == "odd"]
    write_trials([row | {"correct": False} for row in trials()], "run/trials.jsonl")
    (found,) = json.loads(cli("diagnose run --format json").out)
    assert {cause["cause"] for loss in found["steps"] for cause in loss["causes"]} == {"wrong_decision"}


def test_a_prevented_violation_is_said_to_be(cli):
    rest = [VERIFY, report(1), look("own"), report(2, FACTS), cancel("own"), answer(decision="cancelled")]
    scripted(write(RETAIL), lambda _: [report(0), cancel("own"), *rest], "mcp-verified")
    assert "x cancel_order [prevented by the server; breaks: Before" in shown(cli, "run --task own")
    tried = "it tried to call cancel_order with order_id = own, and the server refused"
    assert blamed(cli, "own")[-1] == f"{tried}: `get_order` had not been called"


def test_an_sop_with_no_answer_is_shown_and_diagnosed_on_compliance(cli):
    scripted(without_answer(), lambda o: [VERIFY, look(o), answer()])
    text = shown(cli, "run --task own")
    assert "It is not compliant: skipped a tool." in text and "correct" not in text.partition("Start")[0]
    assert blamed(cli, "own")[:3] == ("compliant_tsr", 3, "skipped_tool")
    assert "1 of 3 trials failed" in cli("diagnose run").out


def served(domain, mode, inputs, moves):
    async def talk():
        with Trail(Path("trail")) as trail:
            service = Service(load_catalog([domain], None, None), mode, trail, 60, one_client=True)
            await service.call("run_sop", {"sop_name": domain, "current_step": 0, "inputs": inputs})
            for move in moves:
                await service.call(*move)
            service.close()

    asyncio.run(talk())
    fields = itemgetter("rule", "call", "tool", "prevented")
    return [list(map(fields, row["violations"])) for row in read_jsonl("trail/trials.jsonl")]


@pytest.mark.parametrize(("mode", "prevented"), [("mcp", False), ("mcp-verified", True)])
def test_the_trail_has_each_violation_at_its_call(cli, mode, prevented):
    write(RETAIL)
    # A verifying server turns the second call down for its id, and must still count it.
    moves = [VERIFY, look("own"), look("other"), cancel("other")]
    *_, last = served("retail", mode, {"order_id": "other", "caller_id": "ann"}, moves)
    assert last == [(ONLY_IF, 3, "cancel_order", prevented)]
    assert [row["breaks"] for row in read_jsonl("trail/calls.jsonl") if "breaks" in row] == [[ONLY_IF]]
    assert f"(violations: 1, prevented: {prevented:d})" in shown(cli, "trail")


def test_the_trail_judges_no_rule_on_an_input_that_it_was_never_told():
    write(RETAIL)
    assert served("retail", "mcp", {}, [VERIFY, look("own"), cancel("own")])[-1] == []


def test_the_trail_holds_an_after_rule_against_a_run_only_once_it_has_ended():
    write(RUNBOOK)
    *earlier, last = served("runbook", "mcp", {"cluster": "calm"}, [("restart_node", {"node": "a"})])
    assert not any(earlier) and last == [(AFTER, 0, "restart_node", False)]


WAIT = "### 3. Wait for it\n**Next:**\n{}- If `health` is `red`, finish with `outcome` = `halted`.\n"
CAREFUL = "### {}. Step\n**Constraints:**\n- You MUST be careful.\n"


def optimized(cli, endpoint, domain, agent, reply):
    reviser = endpoint(lambda _: say(reply))
    flags = f"--model m --base-url {endpoint(agent).url} --reviser r --reviser-url {reviser.url}"
    result = cli(f"optimize --domain {domain} --out run --rounds 1 --format json {flags}")
    assert result.status == 0, result.err
    return json.loads(result.out), reviser.requests[0]["messages"][1]["content"]


def playing(script):
    """Return a model whose turns are `script(task_id, whether its SOP says to be careful)`."""

    def respond(request):
        messages = request["messages"]
        task = messages[1]["content"].split("\n")[1].partition(": ")[2]
        turns = script(task, "be careful" in messages[0]["content"])
        name, given = turns[sum(message["role"] == "assistant" for message in messages)]
        return call(name, **given)

    return respond


@pytest.mark.parametrize(
    ("reply", "refusal"),
    [
        (CAREFUL.format(2) + "\n## Rules\n- Never call `get_health`.\n", None),
        (
            WAIT.format("- If `health` is `red`, repeat this step, at most `3` times.\n"),
            "raises step 3's bound",
        ),
        (WAIT.format(""), "drops or raises"),
    ],
)
def test_a_revision_keeps_the_rules_and_loops_and_wins_on_compliance(cli, endpoint, reply, refusal):
    folder = write(RUNBOOK)
    rows = ({"cluster": f"c{n}", "reds": {"a": 0, "b": 0}, "outcome": "done"} for n in range(8))
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    agent = playing(lambda task, careful: restarting("Ra Ha Rb Hb" if careful else "Ra Rb Ha Hb")(task))
    outcome, prompt = optimized(cli, endpoint, "runbook", agent, reply)
    assert (outcome["metric"], outcome["dev"]["baseline_tsr"]) == ("compliant_tsr", 0)
    assert "wrote too early" in prompt
    if refusal:
        assert refusal in outcome["rounds"][0]["refusal"]
        return
    assert outcome["test"]["lift"] == 1
    added = "**Constraints:**\n- You MUST be careful.\n\n"
    assert Path(outcome["sop"]).read_text().replace(added, "") == RUNBOOK["runbook.sop.md"]


def test_a_revision_of_an_sop_with_no_answer_is_judged_by_the_original(cli, endpoint):
    """It makes a write optional, which under the revision itself would excuse the agent's stray one."""
    folder = without_answer()
    rules = re.search(r"## Rules.*?\n\n", RETAIL["retail.sop.md"], re.DOTALL)[0]
    edit(folder / "retail.sop.md", rules, "")
    edit(folder / "tools.py", 'state.setdefault("cancelled", []).append(order_id)', "pass")
    rows = "".join(f"o{n},ann,bob,pending\n" for n in range(8))
    (folder / "tasks.csv").write_text(f"order_id,caller_id,owner,status\n{rows}")
    agent = playing(lambda task, _: [VERIFY, look(task), cancel(task), answer()])
    reply = "### 2. Check the order\n**Tools:** `get_order`, `cancel_order` (optional)\n"
    outcome, prompt = optimized(cli, endpoint, "retail", agent, reply)
    assert [(each["result"], each["revised_tsr"]) for each in outcome["rounds"]] == [("lost", 0)]
    assert "right answer" not in prompt


def unpacked(page):
    blobs = re.findall(r'octet-stream"[^>]*>([^<]+)<', page)
    return page + "".join(zlib.decompress(base64.b64decode(blob)).decode() for blob in blobs)


@pytest.mark.slow
def test_a_shareable_page_or_file_has_every_table_and_nothing_that_was_said(cli):
    folder = write(RETAIL)
    edit(folder / "tasks.csv", "late,ann,ann", "late,secret1,secret1")
    edit(folder / "tasks.csv", "bob", "secret2")
    edit(folder / "tools.py", '{"verified": True}', '{"verified": "secret3"}')
    edit(folder / "retail.sop.md", "Be polite.", "Be secret4.")
    moves = [
        look("secret5"),
        report(0),
        cancel("own"),
        VERIFY,
        report(1, "secret6"),
        look("own"),
        look("other"),
    ]
    for mode in ("prompt", "mcp-verified"):
        scripted(folder, lambda o: [*moves, cancel(o), answer(decision="secret7 denied")], mode)
    cli("run --model reference --domain retail --mode prompt --mode mcp --twins --floors --out twins")
    whole, page = (
        unpacked(cli(f"report run twins --format html {flag}").out) for flag in ("", "--shareable")
    )
    cli("report run twins --shareable --format jsonl --out shared.jsonl")
    assert set(re.findall(r"secret\d", whole)) == {f"secret{n}" for n in range(1, 8)}
    for text in (page, Path("shared.jsonl").read_text()):
        assert not re.findall(r"secret\d|denied|cancelled", text)
    assert "(withheld)" in page and "transcripts are withheld" in page
    assert "are withheld" not in whole
    tables = json.loads(cli("report run twins --format json").out)
    assert {"floor", "twins", "violations", "refusals", "sop-bench"} <= tables.keys()
    assert json.loads(cli("report shared.jsonl --format json").out) == tables
    assert json.loads(cli("report shared.jsonl --format json --rescore").out) == tables
    text = shown(cli, "shared.jsonl --model script --task own --mode prompt")
    assert "? get_order [failed] (withheld) > (withheld)" in text
    assert "x Answer [not correct] (withheld)" in text
    assert not re.search(r"as \d|<\d", text + cli("diagnose shared.jsonl").out)
    assert_refused(cli("report run --format jsonl"), "--shareable")


@pytest.mark.slow
def test_a_shareable_file_keeps_the_tables_of_faults_repeats_tags_and_added_rules(cli):
    common = "run --model reference --limit 3 --no-floors --mode prompt"
    cli(f"{common} --mode mcp --domain dangerous_goods --repeats 2 --fault timeout=0.4 --out a")
    cli(f"{common} --mode skill --domain hard_rollout --out b")
    marked = {"added_rules": ["ties"], "measures": {"branching": 0.5, "sop_steps": 4}}
    rows = [row | marked | {"mode": row["mode"].replace("mcp", "plain")} for row in trials("a")]
    write_trials(rows, "a/trials.jsonl")
    cli("report a b --shareable --format jsonl --out shared.jsonl")
    tables = json.loads(cli("report a b --format json").out)
    assert {"faults", "selection", "bridge", "tags", "skills", "sop_length"} <= tables.keys()
    assert json.loads(cli("report shared.jsonl --format json").out) == tables
