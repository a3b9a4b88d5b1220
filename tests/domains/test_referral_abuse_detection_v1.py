import pytest

from tests.domains.checks import generated, official, tool_set_sizes, unwinnable
from tests.domains.referral import assert_only_the_last_tool_differs, decides_a_task, outputs, violation_types
from tests.support.runs import needs_bench

NAME = "referral_abuse_detection_v1"


@pytest.fixture(scope="module")
def drawn():
    return generated(NAME, 400)


@needs_bench
def test_tools_match_the_recordings_but_for_the_last():
    assert_only_the_last_tool_differs(NAME)


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == []
    assert tool_set_sizes(task_set) == {3: 200}
    assert violation_types(task_set) == {
        "Abusive Account Creation": 74,
        "Misleading Ad Copy": 31,
        "No Violation": 95,
    }


@pytest.mark.parametrize(
    ("column", "below", "above"),
    [("connected_accounts", 0, 1), ("connected_accounts", 14, 15), ("click_through_rate", 0.4, 0.41)],
)
def test_each_side_of_a_boundary_decides_a_generated_task(drawn, column, below, above):
    assert decides_a_task(drawn, column, below, above)
    assert decides_a_task(drawn, column, above, below)


def test_generated_tasks_have_every_type_and_closures_that_outrank_a_higher_score(drawn):
    assert len(violation_types(drawn)) == 5
    closed = [o for o in map(outputs, drawn.tasks) if o["enforcement_action"] == "Account Closure"]
    assert any(o["clean_score"] > max(o["abusive_score"], o["misleading_score"]) for o in closed)


@pytest.mark.parametrize("column", ["account_status", "website_verified", "order_patterns_suspicious"])
def test_no_field_that_settles_the_official_tasks_settles_the_generated_ones(drawn, column):
    assert len({(task.row[column], task.expected["enforcement_action"]) for task in drawn.tasks}) == 6
