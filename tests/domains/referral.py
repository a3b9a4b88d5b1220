"""What the tests of the two referral domains share."""

from collections import Counter

from sopeval.core.errors import BadCall
from sopeval.domain.tasks import make_task
from tests.domains.checks import differing_recordings


def assert_only_the_last_tool_differs(name):
    """It has a note in our own words, and refuses an unknown id."""
    differing = differing_recordings(name)
    assert {call["tool"] for call in differing} == {"determine_enforcement_action"}
    refused = [call["arguments"]["account_id"] for call in differing if isinstance(call["ours"], BadCall)]
    assert refused == ["ACC999999", "", "acc100000"]
    answered = [call for call in differing if not isinstance(call["ours"], BadCall)]
    assert len(answered) == 200
    assert all(call["ours"] | {"note": ""} == call["result"] | {"note": ""} for call in answered)


def outputs(task):
    return {name: value for step in task.expected_steps for name, value in step.outputs.items()}


def violation_types(task_set):
    return Counter(outputs(task)["violation_type"] for task in task_set.tasks)


def decides_a_task(task_set, column, value, across):
    """Whether some task has this value, and would have another answer just across the boundary."""
    return any(
        not make_task(
            task_set.domain, task.row | task.expected | {column: str(across)}, task_set.data
        ).winnable
        for task in task_set.tasks
        if float(task.row[column]) == value
    )
