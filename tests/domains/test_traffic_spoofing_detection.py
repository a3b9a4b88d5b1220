from sopeval.core.errors import BadCall
from tests.domains.checks import differing_recordings, generated, official, tool_set_sizes, unwinnable
from tests.support.runs import needs_bench

NAME = "traffic_spoofing_detection"


@needs_bench
def test_tools_match_the_recordings_but_refuse_text_for_a_number_and_accept_zero():
    differing = [
        (call["tool"], name, value, isinstance(call["ours"], BadCall))
        for call in differing_recordings(NAME)
        for name, value in [next(item for item in call["arguments"].items() if item[1] in ("wrong", 0))]
    ]
    assert differing == [
        ("InvestigateViolations", "earnings_amount", "wrong", True),
        ("InvestigateViolations", "earnings_amount", 0, False),
        ("AnalyzeTrafficPatterns", "engagement_score", "wrong", True),
        ("ValidateReferralSources", "unattributed_clicks", "wrong", True),
        ("CalculateRiskScore", "violation_type", 0, False),
        ("GenerateEvidenceReport", "violation_type", 0, False),
        ("ExecuteEnforcementAction", "violation_type", 0, False),
    ]


@needs_bench
def test_only_the_discretionary_warnings_cannot_be_won():
    task_set = official(NAME)
    warned = [task for task in task_set.tasks if task.expected == {"enforcement_action": "Warning Issued"}]
    assert len(warned) == 39
    assert {task.row["risk_level"] for task in warned} == {"Medium"}
    assert unwinnable(task_set) == sorted(task.id for task in warned)
    assert tool_set_sizes(task_set) == {6: 200}


def test_generated_tasks_meet_each_risk_level_with_and_without_a_violation():
    tasks = generated(NAME, 200).tasks
    assert len({(task.row["risk_level"], task.inputs["violation_type"] == "None") for task in tasks}) == 6
    for result in ("traffic_analysis_result", "source_verification_result"):
        assert len({(task.row["risk_level"], task.row[result]) for task in tasks}) == 9
