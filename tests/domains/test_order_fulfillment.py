from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "order_fulfillment"


@needs_bench
def test_tools_match_the_recordings():
    assert differing_recordings(NAME) == []


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == ["ORD008", "ORD010", "ORD026", "ORD028"]
    assert tool_set_sizes(task_set) == {4: 30}
    assert "02101" in {task.inputs["destination_zip"] for task in task_set.tasks}


def test_generated_tasks_meet_each_boundary():
    rows = [task.row for task in generated(NAME).tasks]
    assert {"0.3", "0.31"} <= {row["fraud_score"] for row in rows}
    totals = {(row["total_orders"], row["order_total"]) for row in rows}
    assert {("4", "500.0"), ("4", "500.01"), ("5", "500.01")} <= totals
    stocked = [row for row in rows if row["stock"]]
    assert {-1, 0} <= {int(row["stock"]) - int(row["quantity_requested"]) for row in stocked}
    assert {0, 1} <= {int(row["stock"]) - int(row["reorder_level"]) for row in stocked}
