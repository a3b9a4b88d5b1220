from sopeval.core.values import structure
from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "video_classification"


@needs_bench
def test_tools_match_the_recordings():
    assert differing_recordings(NAME) == []


@needs_bench
def test_ceiling_and_expected_tools():
    for tools in ("upstream", "repaired"):
        task_set = official(NAME, tools)
        assert unwinnable(task_set) == ["vid_00164", "vid_00171"]
        assert tool_set_sizes(task_set) == {1: 14, 3: 81, 5: 102}


def test_generated_tasks_meet_the_height_and_confidence_limits_on_both_sides():
    tasks = generated(NAME).tasks
    heights = {(task.row["resolution"], len(task.expected_tools) > 1) for task in tasks}
    assert {("1280x719", False), ("1280x720", True), ("540x960", True)} <= heights
    endings = {
        (max(scores), task.expected_steps[-1].step, task.expected["final_decision"])
        for task in tasks
        if (scores := structure(task.row["confidence_scores"]))
    }
    assert {
        (0.79, 4, "Warning"),
        (0.79, 4, "Age Restrict"),
        (0.8, 6, "Age Restrict"),
        (0.8, 6, "Remove"),
    } <= endings
