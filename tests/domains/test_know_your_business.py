from datetime import datetime

from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "know_your_business"


@needs_bench
def test_tools_match_the_recordings():
    assert differing_recordings(NAME) == []


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == [f"biz_{n:03d}" for n in (12, 17, 37, 67, 99, 124, 134)]
    assert tool_set_sizes(task_set) == {8: 90}


def test_generated_tasks_meet_the_license_window_on_both_sides():
    gaps = {
        (
            datetime.fromisoformat(t.row["license_expiry_date"])
            - datetime.fromisoformat(t.row["date_of_entry"])
        ).days
        for t in generated(NAME).tasks
    }
    assert {-43, -42, 42, 43} <= gaps
