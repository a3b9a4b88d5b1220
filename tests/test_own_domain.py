import json
from pathlib import Path

import pytest

from sopeval.core.errors import UsageError
from tests.support.endpoint import call, script
from tests.support.folders import BEDROCK, FLAT, add_column, append, bench_folder, edit, starter, task_set
from tests.support.runs import trials

SOP, CONFIG, TASKS = "refunds/refunds.sop.md", "refunds/domain.toml", "refunds/tasks.csv"
BOTH = ["get_order", "get_risk"]
PAID, UNPAID = 0, 2


def judge_the_status():
    """Make step 1's branch rest on a judgement, which no tool gives."""
    edit(SOP, "- `status` (one of: paid, unpaid; from `get_order`)", "- `is_paid` (yes/no)")
    edit(SOP, "If `status` is `unpaid`", "If `is_paid` is `no`")


def test_branches_on_inputs_and_tool_results_need_no_rules():
    starter()
    tasks = task_set().tasks
    assert (tasks[PAID].expected_tools, tasks[UNPAID].expected_tools) == (BOTH, ["get_order"])
    assert tasks[PAID].expected_steps[1].outputs == {"risk": 10, "decision": "refund"}
    assert all(task.winnable for task in tasks)


def test_a_decision_in_prose_leaves_the_tools_known_and_the_ceiling_unknown():
    starter()
    Path(SOP).write_text(Path(SOP).read_text().partition("**Next:**\n- If `risk`")[0])
    task = task_set().tasks[PAID]
    assert (task.expected_tools, task.winnable) == (BOTH, None)
    assert task.expected_steps[1].outputs == {"risk": 10}  # and not the label, as if the SOP gave it
    with pytest.raises(UsageError, match="is winnable is unknown"):
        task_set(winnable_only=True)


def test_a_branch_on_a_judgement_is_unknown_until_a_column_gives_it():
    starter()
    judge_the_status()
    assert {(t.expected_tools, t.expected_steps, t.winnable) for t in task_set().tasks} == {
        (None, None, None)
    }
    add_column(TASKS, "Is Paid", ["yes", "", "no"])
    tasks = task_set().tasks[:3]
    assert [(t.expected_tools, t.winnable) for t in tasks] == [
        (BOTH, None),
        (None, None),
        (["get_order"], None),
    ]
    assert "Is Paid" not in tasks[0].inputs | tasks[0].row


def test_an_unknown_branch_that_changes_no_tool_leaves_the_tools_known():
    starter()
    judge_the_status()
    edit(SOP, "finish with `decision` = `reject`.\n\n### 2.", "go to step 3.\n\n### 2. Think\n\n### 3.")
    task = task_set().tasks[UNPAID]
    assert (task.expected_tools, task.expected_steps) == (BOTH, None)


def test_an_answer_declared_before_the_value_that_decides_it():
    starter()
    risk = "- `risk` (number; from `get_risk`)\n"
    edit(SOP, risk, "")
    edit(SOP, "answer)\n", f"answer)\n{risk}")
    assert task_set().tasks[3].expected_steps[1].outputs == {"risk": 90, "decision": "reject"}


def test_an_sop_that_lists_no_tool_gives_unknown_figures_and_not_full_marks(cli, endpoint):
    starter()
    Path(SOP).write_text("### 1. Decide\n**Expected Output:**\n- `decision` (text; answer)\n")
    server = endpoint(script(call("submit_answer", decision="reject")))
    assert cli(f"run --domain refunds --model m --base-url {server.url} --mode prompt --out run").status == 0
    assert {trial["pa_coverage"] for trial in trials()} == {None}
    (row,) = json.loads(cli("report run --table summary --format json").out)
    assert (row["raw_tsr"], row["grounded_tsr"], row["adherence"]) == (pytest.approx(5 / 12), None, None)


def test_a_column_of_expected_tools_overrules_the_sop_and_is_hidden():
    starter()
    add_column(TASKS, "Expected Tools", ["get_risk", "none", "", "get_order|get_risk", '"[""get_order""]"'])
    tasks = task_set().tasks[:5]
    assert [task.expected_tools for task in tasks] == [["get_risk"], [], ["get_order"], BOTH, ["get_order"]]
    assert [task.expected_steps is None for task in tasks] == [True, True, False, False, True]
    assert set(tasks[0].row) == {"order_id", "amount", "status", "customer_id", "past_refunds"}


def test_a_tool_whose_result_nothing_reads_is_not_called_before_the_run():
    starter()
    append("refunds/tools.py", "\n@tool\ndef pay(order_id: str):\n    open('paid', 'w').close()\n")
    edit(SOP, "**Tools:** `get_risk`", "**Tools:** `get_risk`, `pay`")
    task = task_set().tasks[PAID]
    assert task.expected_steps[1].tool_calls[1].arguments == {"order_id": "A-4817"}
    assert not Path("paid").exists()


def test_a_tool_that_crashes_or_hangs_makes_its_branch_unknown(capsys):
    starter()
    edit(CONFIG, "id_column", "tool_timeout = 0.3\nid_column")
    edit(CONFIG, "lookups.get_order", "lookups.unused")
    edit(SOP, "`status`", "`state`")  # so that no column gives it
    body = "    open('calls', 'a').write('x')\n    time.sleep(5)"
    append("refunds/tools.py", f"import time\n@tool\ndef get_order(order_id: str):\n{body}")
    assert {task.expected_tools for task in task_set().tasks} == {None}
    assert len(Path("calls").read_text()) <= 9  # those begun before the second timeout
    assert "get_order hangs" in capsys.readouterr().err
    edit("refunds/tools.py", "time.sleep(5)", "1 / 0")
    assert {task.expected_tools for task in task_set().tasks} == {None}


def test_own_tasks_win_over_data(cli):
    starter()
    Path("data").mkdir()
    result = cli("run --domain refunds --model reference --data data --limit 2 --out run")
    assert result.status == 0
    assert "tasks.csv" in result.err


def test_columns_may_be_spelled_differently_in_each_place():
    starter()
    edit(CONFIG, 'key = "order_id"', 'key = "Order ID"')
    edit(CONFIG, '["status", "customer_id"]', '["Status", "Customer ID"]')
    tasks = task_set()
    assert all(task.winnable for task in tasks.tasks)
    result = tasks.tools_for(tasks.tasks[0]).run("get_order", {"order_id": "A-7752"})
    assert result == {"Status": "unpaid", "Customer ID": "C-381"}


def test_plain_functions_and_their_neighbours_load_in_each_folder():
    for name, risk in (("one", 1), ("two", 2)):
        folder = starter(name)
        (folder / "helpers.py").write_text(f"N = {risk}")
        code = "from helpers import N\nfrom json import loads\nasync def get_risk(customer_id): return N"
        (folder / "tools.py").write_text(code, encoding="utf-16")
        tasks = task_set(name)
        assert list(tasks.domain.tools) == ["get_risk", "get_order"]
        assert tasks.tasks[PAID].expected_steps[1].outputs["risk"] == risk


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        (CONFIG, '"amount"]', '"Decision"]', "`Decision` is an answer. Take it out of `inputs`"),
        (CONFIG, '["status",', '["decision",', "`decision` is an answer. Take it out of `lookups`"),
        (CONFIG, 'key = "order_id"', 'key = "decision"', "`decision` is an answer"),
        (CONFIG, '"past_refunds"', '"expected_tools"', "holds the expected tools"),
        (CONFIG, "lookups.get_order", "lookups.get_risk", "two tools named 'get_risk'"),
        (CONFIG, "lookups.get_order", "lookups.run_sop", "rename the tool 'run_sop'"),
        (CONFIG, "id_column", 'expected_tools_column = "calls"\nid_column', "no column named calls"),
        (CONFIG, "id_column", 'tools = "mine.py"\nid_column', "Cannot read .*mine.py"),
        (CONFIG, "[lookups.get_order]", "[mcp]\n[lookups.get_order]", "either `command` or `url`"),
        (CONFIG, "inputs =", "<<<<<<< HEAD\ninputs =", "line 5: a merge-conflict marker"),
        (TASKS, "A-1093", "A-4817", "line 3: the id 'A-4817' is on line 2 too"),
        (TASKS, "620.00", "620 USD", "it is '620 USD'"),
        (TASKS, "A-1093", "", "line 3: order_id is empty"),
        (TASKS, "1200.00", '"$1,200"', r"task A-3947: step 2 compares `amount` .* '\$1,200'"),
        (
            TASKS,
            "decision\n",
            "decision,expected_tools\nA-1,1,paid,C-1,0,refund,get_rsk\n",
            "line 2: .*'get_risk'",
        ),
        ("refunds/tools.py", "@tool", "raise SystemExit(3)\n@tool", "tools.py, line 6: SystemExit"),
        ("refunds/tools.py", "@tool", "@tool(", "SyntaxError"),
    ],
)
def test_a_faulty_folder_is_refused_with_the_cause(path, old, new, message):
    starter()
    edit(path, old, new)
    with pytest.raises(UsageError, match=message):
        task_set()


def test_two_task_files_are_ambiguous():
    (starter() / "tasks.jsonl").write_text("")
    with pytest.raises(UsageError, match=r"both tasks\.csv and tasks\.jsonl"):
        task_set()


@pytest.mark.parametrize("spec", [BEDROCK, FLAT])
@pytest.mark.parametrize("metadata", [{}, {"input_columns": ["parcel_id", "zip", "final_route"]}])
def test_a_folder_in_sop_benchs_layout_runs_and_never_shows_an_answer(cli, endpoint, spec, metadata):
    before = sorted(bench_folder(spec, **metadata).iterdir())
    server = endpoint(
        script(call("weighParcel", parcel_id="007"), call("submit_answer", final_route="freight"))
    )
    result = cli(f"run --domain parcels --mode plain --model m --base-url {server.url} --out run")
    assert result.status == 0
    assert "importing" not in result.out and "starting" not in result.out
    assert {t["task_id"]: (t["correct"], t["pa_coverage"]) for t in trials()} == {
        "007": (True, None),
        "008": (False, None),
    }
    last = server.requests[-1]
    assert {r["messages"][1]["content"].partition("\n\n")[0] for r in server.requests} == {
        "Task:\nparcel_id: 007\nzip: 02101",
        "Task:\nparcel_id: 008\nzip: 10001",
    }
    assert last["tools"][0]["function"]["parameters"] == BEDROCK["toolSpec"]["inputSchema"]["json"]
    assert "freight" not in json.dumps(last["tools"])
    assert json.loads(last["messages"][-1]["content"]) == {"kg": 31, "note": None}
    assert sorted(Path("parcels").iterdir()) == before


def test_unlisted_inputs_leave_out_what_the_copy_without_answers_lacks():
    folder = bench_folder()
    (folder / "test_set_without_outputs.csv").write_text("parcel_id\n009\n")
    assert task_set(folder).tasks[0].inputs == {"parcel_id": "007"}


def test_rows_with_no_id_are_numbered():
    edit(bench_folder() / "data.csv", "008", "007")
    assert [task.id for task in task_set("parcels").tasks] == ["1", "2"]


def test_an_informal_sop_is_refused_in_a_step_mode(cli):
    result = cli("run --model reference --mode mcp --domain", bench_folder())
    assert (result.status, "init --from" in result.err) == (2, True)


def test_a_folder_named_like_a_built_in_domain_is_not_passed_over_in_silence(cli):
    starter().rename("dangerous_goods")
    assert "write ./dangerous_goods" in cli("lint dangerous_goods").err
    assert task_set("./dangerous_goods").source == "own"
