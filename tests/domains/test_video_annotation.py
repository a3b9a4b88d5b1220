from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "video_annotation"
# Each column with a value that just passes, and one that just fails.
LIMITS = [
    ("resolution_width", 1920, 1919), ("resolution_height", 1080, 1079), ("frame_rate", 24, 23.9),
    ("frame_rate", 60, 60.1), ("bit_depth", 8, 9), ("bit_depth", 10, 11), ("channel_count", 3, 2),
    ("time_offset", -1, -1.01), ("time_offset", 1, 1.01), ("object_distance", 1, 0),
    ("object_distance", 150, 151), ("confidence_threshold_object_detection", 0.851, 0.85),
    ("predicted_iou", 0.75, 0.749), ("spatial_accuracy_score", 0.85, 0.849),
    ("temporal_consistency_score", 0.801, 0.8), ("min_reviewers", 2, 1),
    ("inter_annotator_score", 0.75, 0.749),
]  # fmt: skip


@needs_bench
def test_tools_match_the_recordings_but_take_a_number_as_text():
    differing = differing_recordings(NAME)
    assert [(call["tool"], call["arguments"]["predicted_iou"], "error" in call) for call in differing] == [
        ("runAutomatedQC", "0.971883360315846", True),
        ("performHumanValidation", "0.971883360315846", True),
    ]


@needs_bench
def test_ceiling_and_expected_tools():
    for tools in ("upstream", "repaired"):
        task_set = official(NAME, tools)
        assert unwinnable(task_set) == []
        assert tool_set_sizes(task_set) == {1: 32, 4: 8, 6: 85}


def test_generated_tasks_fail_at_every_gate_and_meet_every_limit_on_both_sides():
    tasks = generated(NAME).tasks
    passing = [task for task in tasks if task.expected["final_status"] == "True"]
    failing = [task for task in tasks if task.expected["final_status"] == "False"]
    assert {len(task.expected_tools) for task in failing} == {1, 2, 3, 4, 5, 6}
    for column, passes, fails in LIMITS:
        assert passes in {float(task.row[column]) for task in passing}
        assert fails in {float(task.row[column]) for task in failing}
