from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "dangerous_goods"


@needs_bench
def test_tools_match_the_recordings():
    assert differing_recordings(NAME) == []


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == []
    assert tool_set_sizes(task_set) == {4: 269, 0: 5}


def test_generated_tasks_meet_every_total_and_count_of_missing_scores():
    outputs = [step.outputs for task in generated(NAME).tasks for step in task.expected_steps]
    assert {o["hazard_score"] for o in outputs if "hazard_score" in o} == set(range(4, 21))
    assert {o["missing_scores"] for o in outputs if "missing_scores" in o} == set(range(5))
    assert {o["id_is_valid"] for o in outputs if "id_is_valid" in o} == {True, False}
