from collections import Counter

from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "warehouse_package_inspection"
UNKNOWN = "PO000000006"


@needs_bench
def test_upstream_tools_differ_from_the_recordings_only_where_meant():
    differing = differing_recordings(NAME)
    refused = [(call["tool"], call["arguments"]["po_number"]) for call in differing if "result" in call]
    assert refused == [
        ("validateBarcode", UNKNOWN),
        ("calculateQuantityVariance", UNKNOWN),
        ("calculateQuantityVariance", ""),
        ("verifyWarehouseLocation", UNKNOWN),
        ("assessPackageCondition", UNKNOWN),
        ("calculateChargeback", UNKNOWN),
        ("calculateChargeback", ""),
        ("updateResolutionStatus", UNKNOWN),
        ("generateProblemReport", UNKNOWN),
    ]
    # A number for text, or text for a number.
    accepted = [(call["tool"], *call["arguments"].values()) for call in differing if "error" in call]
    assert accepted == [
        ("validateBarcode", "PO987654435", 4005258000198, "barcode/barcode_0114_02.jpg"),
        ("calculateQuantityVariance", "PO987654435", 475, 475, "475"),
        ("verifyWarehouseLocation", "PO987654435", "FC-HOU13", 5),
    ]


@needs_bench
def test_the_repair_changes_only_the_two_inspections():
    changed = Counter(call["tool"] for call in differing_recordings(NAME, "repaired") if not call["probe"])
    assert changed == {"validateBarcode": 68, "assessPackageCondition": 64}


@needs_bench
def test_upstream_ceiling_and_expected_tools():
    task_set = official(NAME, "upstream")
    lost = [task for task in task_set.tasks if not task.winnable]
    misread = [t for t in lost if str(t.expected_steps[0].outputs["barcode_match"]) != t.row["barcode_match"]]
    assert (len(lost), len(misread)) == (70, 62)
    assert tool_set_sizes(task_set) == {2: 72, 7: 78}


@needs_bench
def test_repaired_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == sorted(task_set.tasks[row].id for row in (4, 6, 22, 28, 65, 109, 111, 145))
    assert tool_set_sizes(task_set) == {2: 54, 7: 96}


def test_generated_tasks_have_every_problem_and_meet_the_variance_limit_on_both_sides():
    problems, edges = set(), set()
    for task in generated(NAME).tasks:
        if len(task.expected_tools) == 7:
            found = task.expected_steps[4].outputs["problem_type"]
            problems |= set(found)
            confirmed, received = (int(task.row[f"{name}_quantity"]) for name in ("confirmed", "received"))
            units_past_limit = abs(received - confirmed) - confirmed / 20
            edges.add((received > confirmed, units_past_limit, *found))
    assert len(problems) == 6
    severe = "Severe Unmatched Quantity"
    assert {(True, 0), (False, 0), (True, 1, severe), (False, 1, severe)} <= edges
