"""What must hold for every built-in domain."""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import islice
from random import Random

import pytest

from sopeval.core.task_message import write_task
from sopeval.domain.audit import audit
from sopeval.domain.loader import builtin_domains, load_domains
from sopeval.domain.tasks import Selection, make_task
from sopeval.domain.tools.tool import Dataset
from tests.domains.checks import generated, official
from tests.support.runs import BENCH, DATA, needs_bench, trials

every_domain = pytest.mark.parametrize("name", builtin_domains())


@every_domain
def test_a_faithful_executor_wins_every_generated_task_and_takes_every_step(name):
    task_set = generated(name)
    assert len({task.id for task in task_set.tasks}) == 1000
    assert [task.id for task in task_set.tasks if not task.winnable] == []
    steps = [step for task in task_set.tasks for step in task.expected_steps]
    assert {step.step for step in steps} == {step.number for step in task_set.domain.sop.steps}
    assert all(call.ok for step in steps for call in step.tool_calls)


@every_domain
def test_generated_labels_are_balanced(name):
    tasks = generated(name, 300).tasks
    answers = Counter(json.dumps(task.expected) for task in tasks)
    assert len(answers) > 1
    assert max(answers.values()) / len(tasks) <= 1 / len(answers) + 0.1


@every_domain
def test_reference_follows_generated_tasks_through_both_modes(cli, name):
    assert cli(f"run --model reference --domain {name} --limit 30 --out run").status == 0
    records = trials()
    assert len(records) == 60
    for record in records:
        assert (record["status"], record["correct"], record["pa_coverage"]) == ("ok", True, 1.0)
        expected = [
            (c["name"], c["arguments"]) for step in record["expected_steps"] for c in step["tool_calls"]
        ]
        assert [(c["name"], c["arguments"]) for c in record["tool_calls"]] == expected


@needs_bench
@every_domain
def test_official_tasks_keep_their_ids_and_show_no_leaking_column(name):
    facts = json.loads((BENCH / "facts" / f"{name}.json").read_text())
    task_set = official(name)
    assert len(task_set.tasks) == facts["tasks"]
    assert task_set.domain.config.id_column == facts["id_column"]
    assert not set(task_set.tasks[0].inputs) & {*facts["answer_columns"], *facts["leaking_columns"]}


@needs_bench
@every_domain
def test_reference_wins_exactly_the_winnable_official_tasks_in_both_modes(cli, name):
    line = f"run --model reference --domain {name} --tools upstream --no-floors --out run --data"
    assert cli(line, DATA).status == 0
    records = trials()
    assert {record["mode"] for record in records} == {"prompt", "mcp"}
    for record in records:
        assert (record["status"], record["pa_coverage"], record["correct"]) == ("ok", 1.0, record["winnable"])


@every_domain
def test_answer_columns_change_nothing_that_a_model_is_told(name):
    (domain,) = load_domains([name])
    for cells in islice(domain.generator(Random(0)), 20):
        row = {column: "" if cell is None else str(cell) for column, cell in cells.items()}
        before = make_task(domain, row, Dataset([]))
        after = make_task(domain, row | dict.fromkeys(domain.sop.answer_fields, "changed"), Dataset([]))
        assert after.expected != before.expected
        assert write_task(after.inputs) == write_task(before.inputs)


def test_a_seed_gives_the_same_tasks_in_another_process():
    def hashes(seed, hash_seed):
        code = (
            "from sopeval.runner.plan import make_plan; from sopeval.runner.settings import RunSettings;"
            f"plan = make_plan(RunSettings(domains=['all'], seed={seed}, limit=30));"
            "print(*(entry.tasks_hash for entry in plan.manifest().domains.values()))"
        )
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()

    first = hashes(0, "1")
    assert len(first) == len(builtin_domains())
    assert hashes(0, "2") == first
    assert not set(hashes(1, "1")) & set(first)


# The inputs from which an SOP itself decides, so that they must say something of the answer.
DECIDING_INPUTS = {}


@every_domain
def test_an_audit_finds_no_defect_in_generated_tasks(name):
    (domain,) = load_domains([name])
    in_steps = {use.name for step in domain.sop.steps for use in step.tools}
    allowed = {*DECIDING_INPUTS.get(name, ()), *(domain.tools.keys() - in_steps)}
    assert [f.message for f in audit(domain, Selection()).findings if f.subject not in allowed] == []
