from collections import Counter

from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "patient_intake"


@needs_bench
def test_tools_match_the_recordings():
    assert differing_recordings(NAME) == []


@needs_bench
def test_ceiling_and_expected_tools():
    task_set = official(NAME)
    assert unwinnable(task_set) == []
    assert tool_set_sizes(task_set) == {6: 66}


@needs_bench
def test_a_blank_habit_is_shown_as_none():
    habits = [(t.inputs["alcohol_consumption"], t.inputs["exercise_frequency"]) for t in official(NAME).tasks]
    assert sum("None" in pair for pair in habits) == 32


def test_generated_registrations_are_balanced_and_fail_in_every_way():
    answers = [task.expected for task in generated(NAME, 200).tasks]
    assert Counter(answer["user_registration"] for answer in answers) == {"success": 100, "failure": 100}
    outcomes = {
        (a["insurance_validation"], a["prescription_insurance_validation"], a["pharmacy_check"]): a
        for a in answers
    }
    assert len(outcomes) == 8
    succeeding = [checks for checks, a in outcomes.items() if a["user_registration"] == "success"]
    assert succeeding == [("valid", "valid", "yes")]
