from datetime import date

import pytest

from tests.domains.checks import generated, official, tool_set_sizes, unwinnable
from tests.domains.referral import assert_only_the_last_tool_differs, decides_a_task, outputs, violation_types
from tests.support.runs import needs_bench

NAME = "referral_abuse_detection_v2"
BOUNDARIES = [
    ("connected_accounts", 0, 1),
    ("connected_accounts", 14, 15),
    ("connected_accounts", 24, 25),
    ("click_through_rate", 0.4, 0.41),
    ("account_age_days", 29, 30),
    ("off_hours_activity_percentage", 29.9, 30),
    ("off_hours_activity_percentage", 60, 60.1),
    ("customer_complaint_count", 2, 3),
    ("customer_complaint_count", 5, 6),
    ("customer_complaint_count", 10, 11),
    ("revenue_amount", 100, 100.01),
    ("revenue_amount", 1000, 1000.01),
    ("revenue_amount", 5000, 5000.01),
    ("refund_rate_percentage", 40, 40.1),
    ("previous_violations_count", 0, 1),
    ("previous_violations_count", 1, 2),
]


@pytest.fixture(scope="module")
def drawn():
    return generated(NAME)


@needs_bench
def test_tools_match_the_recordings_but_for_the_last():
    assert_only_the_last_tool_differs(NAME)


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == []
    assert tool_set_sizes(task_set) == {6: 200}
    assert violation_types(task_set) == {
        "Temporal Fraud": 2,
        "Abusive Account Creation": 16,
        "Misleading Ad Copy": 8,
        "Personal Orders": 7,
        "No Violation": 133,
        "Inconclusive": 34,
    }
    assert {outputs(task)["review_date"] for task in task_set.tasks} == {"2025-11-29"}


@pytest.mark.parametrize(("column", "below", "above"), BOUNDARIES)
def test_each_side_of_a_boundary_decides_a_generated_task(drawn, column, below, above):
    assert decides_a_task(drawn, column, below, above)
    assert decides_a_task(drawn, column, above, below)


def test_a_warning_is_critical_for_ninety_days(drawn):
    seen = set()
    for task in drawn.tasks:
        found = outputs(task)
        if task.row["previous_violations_count"] == "1" and "severity" in found:
            age = date.fromisoformat(found["review_date"]) - date.fromisoformat(
                task.row["last_violation_date"][:10]
            )
            seen.add((age.days, task.row["warning_issued"], found["severity"]))
    assert {(90, "True", "Critical"), (91, "True", "High"), (90, "False", "High")} <= seen
    assert (90, "True", "High") not in seen


def test_generated_tasks_have_every_type_at_every_severity(drawn):
    cases = {(found["violation_type"], found.get("severity")) for found in map(outputs, drawn.tasks)}
    assert len(cases) == 4 * 4 + 2
    assert {("No Violation", None), ("Inconclusive", None)} <= cases
