from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "content_flagging"


@needs_bench
def test_upstream_tools_match_the_recordings_but_refuse_a_bot_index_that_is_no_probability():
    differing = differing_recordings(NAME)
    assert [(call["tool"], call["arguments"]["bot_probability_index"]) for call in differing] == [
        ("calculate_user_trust_score", "high"),
        ("calculate_user_trust_score", 5),
    ]


@needs_bench
def test_upstream_ceiling_is_that_of_one_fixed_draw():
    task_set = official(NAME, "upstream")
    won = [task for task in task_set.tasks if task.winnable]
    assert len(won) == 63  # a literal, so that a draw that varies by process fails
    assert "user_banned" not in {task.expected["final_decision"] for task in won}
    assert tool_set_sizes(task_set) == {4: 168}
    for task in task_set.tasks:
        first = task.expected_steps[0]
        (call,) = first.tool_calls
        assert task_set.tools_for(task).run(call.name, call.arguments) == first.outputs


@needs_bench
def test_repaired_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == ["C123456841"]
    assert tool_set_sizes(task_set) == {4: 168}


def test_generated_tasks_meet_every_cut_off_on_both_sides():
    outcomes = {
        (int(task.row["content_severity_index"]), task.expected["final_decision"])
        for task in generated(NAME).tasks
    }
    assert {
        (34, "allowed"),
        (35, "warning"),
        (70, "warning"),
        (71, "removed"),
        (84, "removed"),
        (85, "user_banned"),
    } <= outcomes
