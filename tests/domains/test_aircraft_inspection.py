from collections import Counter

from sopeval.core.answers import is_correct
from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "aircraft_inspection"


@needs_bench
def test_tools_match_the_recordings():
    assert differing_recordings(NAME) == []


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == []
    assert tool_set_sizes(task_set) == {7: 112}
    assert all(call.ok for task in task_set.tasks for step in task.expected_steps for call in step.tool_calls)


@needs_bench
def test_a_blank_answer_is_null_and_can_be_given_with_the_listed_labels():
    task_set = official(NAME)
    blank = [task for task in task_set.tasks if None in task.expected.values()]
    assert len(blank) == 12
    fields = task_set.domain.sop.answer_fields
    for task in blank:
        answer = {name: (value or "null").lower() for name, value in task.expected.items()}
        assert all(value in fields[name].labels for name, value in answer.items())
        assert is_correct(answer, task.expected)


def test_generated_results_are_balanced_whatever_the_battery_reads():
    tasks = [task for task in generated(NAME).tasks if task.inputs["battery_status"] == "operational"]
    for field in tasks[0].expected:
        counts = Counter(task.expected[field] for task in tasks)
        assert len(counts) > 1
        assert max(counts.values()) / len(tasks) < 1 / len(counts) + 0.1
