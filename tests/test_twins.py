"""Twins: how they are made, run, counted and shown."""

import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from sopeval.core.answers import is_correct
from sopeval.domain.loader import builtin_domains, load_domain
from sopeval.domain.tasks import Selection, load_tasks
from sopeval.domain.twins import add_twins, describe_twins
from sopeval.runner.plan import make_plan
from sopeval.runner.settings import RunSettings
from tests.support.procedures import RETAIL, RUNBOOK, write
from tests.support.runs import DATA, assert_refused, needs_bench

REFERENCE = "run --model reference --mode prompt --out run"
GENERATOR = "def generate(rng):\n    yield {}\n\ndef twins(row, rng):\n"
NO_ANSWER = RETAIL | {
    "retail.sop.md": RETAIL["retail.sop.md"]
    .replace(" with `decision` = `denied`", "")
    .partition("\n**Expected Output:**\n- `decision`")[0]
}


def with_twins(folder, **selection):
    return add_twins(load_tasks(load_domain(folder), Selection(**selection)), 0)


def pairs(task_set):
    return [(task, task_set.twins[task.id]) for task in task_set.tasks if task.id in task_set.twins]


def changed(task, twin):
    return {name: cell for name, cell in twin.row.items() if task.row.get(name) != cell}


@pytest.mark.parametrize("data", [None, pytest.param(DATA, marks=needs_bench)], ids=["generated", "official"])
@pytest.mark.parametrize("name", builtin_domains())
def test_every_domain_has_twins_with_the_same_inputs_and_another_answer(name, data):
    task_set = with_twins(builtin_domains()[name], data=data, source=None if data else "generated", limit=8)
    assert pairs(task_set)
    for task, twin in pairs(task_set):
        assert (twin.inputs, twin.split, twin.twin_of) == (task.inputs, task.split, task.id)
        assert not is_correct(twin.expected, task.expected)
        assert changed(task, twin).keys() <= set(task_set.domain.config.hidden)
        assert all(call.ok for call in twin.expected_calls)


def test_one_fact_changes_where_one_is_enough_whatever_the_limit():
    folder = builtin_domains()["aircraft_inspection"]
    few, more = (with_twins(folder, source="generated", limit=limit) for limit in (3, 9))
    assert [len(changed(*pair)) for pair in pairs(more)] == [1] * 9
    assert pairs(few) == pairs(more)[:3]


def test_a_twin_of_a_mislabelled_task_differs_from_the_faithful_answer_too():
    table = (
        RETAIL["tasks.csv"].replace("pending,cancelled", "pending,denied") + "ok,ann,ann,pending,cancelled\n"
    )
    task_set = with_twins(write(RETAIL | {"tasks.csv": table}))
    assert {task: twin.expected["decision"] for task, twin in task_set.twins.items()} == {
        "late": "cancelled",
        "other": "cancelled",
        "ok": "denied",
    }
    assert "3 of 4 tasks have a twin; 1 have none" in next(describe_twins(task_set))


def test_no_lookup_in_a_twins_world_finds_the_originals_row():
    task_set = with_twins(write(RETAIL))
    data = task_set.tools_for(task_set.twins["late"]).data
    assert data.find("order_id", "late")["status"] == "pending"
    assert data.find("status", "shipped") is None
    assert [row["status"] for row in data.rows] == [row["status"] for row in data.rows[:]] == ["pending"] * 3
    assert task_set.tools_for(task_set.tasks[1]).data.find("order_id", "late")["status"] == "shipped"


def test_a_twin_has_its_own_loops_and_state():
    twin = with_twins(write(RUNBOOK)).twins["calm"]
    assert twin.expected == {"outcome": "halted"}
    assert twin.expected_state["restarted"] == ["a", "b"]


def test_a_fact_that_names_its_row_is_not_borrowed():
    header, *rows = RETAIL["tasks.csv"].splitlines()
    table = "\n".join([header + ",scan", *(f"{row},{row.split(',')[0]}.pdf" for row in rows)])
    config = RETAIL["domain.toml"].replace('"status"', '"status", "scan"')
    assert (
        with_twins(write(RETAIL | {"tasks.csv": table, "domain.toml": config})).twins["late"].row["scan"]
        == "late.pdf"
    )


def test_the_search_calls_no_tool_that_may_touch_the_world():
    tools = (
        RETAIL["tools.py"]
        .replace(", state: State", "")
        .replace('state.setdefault("cancelled", []).append(order_id)', 'open("touched", "w").close()')
    )
    task_set = with_twins(write(RETAIL | {"tools.py": tools}))
    assert len(task_set.twins) == 3 and not Path("touched").exists()
    assert "may call cancel_order on made-up facts" in list(describe_twins(task_set))[1]


def test_a_domain_with_an_mcp_server_says_why_it_has_none():
    task_set = load_tasks(load_domain(write(RETAIL)), Selection())
    config = task_set.domain.config
    served = type(config)(**config.model_dump(exclude={"mcp"}), mcp={"command": ["never-started"]})
    task_set = add_twins(replace(task_set, domain=replace(task_set.domain, config=served)), 0)
    assert "0 of 3 tasks have a twin; 3 have none, as an MCP server's" in next(describe_twins(task_set))


def test_a_generator_may_offer_changes_and_the_smallest_is_taken():
    hook = '    yield {"owner": "eve", "status": "shipped"}\n    yield row | {"owner": "eve"}\n'
    task_set = with_twins(write(RETAIL | {"generator.py": GENERATOR + hook}))
    assert [changed(*pair) for pair in pairs(task_set)] == [{"owner": "eve"}]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"generator.py": GENERATOR + '    yield {"caller_id": "eve"}'}, ["generator.py", "'caller_id'"]),
        ({"generator.py": GENERATOR + "    yield 1"}, ["generator.py", "Yield a dict"]),
        ({"generator.py": GENERATOR + "    yield 1 / 0"}, ["generator.py, line 5", "ZeroDivisionError"]),
        (
            {"domain.toml": RETAIL["domain.toml"] + 'twin_facts = ["decision"]'},
            ["twin_facts", "owner, status"],
        ),
        ({"tasks.csv": RETAIL["tasks.csv"].replace("other,", "own.twin,")}, ["'own.twin'", "Rename"]),
    ],
)
def test_bad_input_is_named(cli, files, words):
    assert_refused(cli(REFERENCE, "--twins", "--domain", str(write(RETAIL | files))), *words)


def test_twins_follow_their_originals_and_a_worker_gets_the_same():
    plan = make_plan(RunSettings(twins=True, tasks="generated", limit=2, modes=["prompt"]))
    first, second = (task.id for task in plan.task_sets[0].tasks)
    assert [key.task_id for key in plan.keys("m")] == [first, f"{first}.twin", second, f"{second}.twin"]
    assert pickle.loads(pickle.dumps(plan)).task_sets[0].twins == plan.task_sets[0].twins
