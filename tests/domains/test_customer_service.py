import json
from collections import Counter

import pytest

from sopeval.core.values import structure
from tests.domains.checks import differing_recordings, generated, official, unwinnable
from tests.support.runs import BENCH, needs_bench

NAME = "customer_service"


@needs_bench
@pytest.mark.parametrize("tools", ["upstream", "repaired"])
def test_tools_differ_from_the_recordings_only_where_meant(tools):
    differing = differing_recordings(NAME, tools)
    assert all("error" in call for call in differing)
    assert [(call["tool"], *call["arguments"].values()) for call in differing] == [
        ("getAuthenticationDetails", "TUV-01234", "true"),  # a boolean as text
        ("createSessionAndOpenTicket", "KLM-90123", True, True),  # its error gave FAILED away
        ("createEscalation", "SES-20250510-HIJ01234-001", "TKT-2025051268", False, True),  # and RESOLVED
    ]


@needs_bench
@pytest.mark.parametrize("tools", ["upstream", "repaired"])
def test_ceiling_and_expected_tools(tools):
    task_set = official(NAME, tools)
    noted = json.loads((BENCH / "facts" / f"{NAME}.json").read_text())["expected_tool_sets"]
    assert unwinnable(task_set) == []
    assert Counter(tuple(task.expected_tools) for task in task_set.tasks) == {
        tuple(entry["tools"]): entry["tasks"] for entry in noted
    }


@needs_bench
@pytest.mark.parametrize("tools", ["upstream", "repaired"])
def test_claiming_the_flags_works_alike_whatever_the_answer(tools):
    task_set = official(NAME, tools)
    tasks = [task for task in task_set.tasks if len(task.expected_tools) > 1]
    assert len({task.expected["final_resolution_status"] for task in tasks}) == 4
    for task in tasks:
        run, account = task_set.tools_for(task).run, {"account_id": task.id}
        opened = run(
            "createSessionAndOpenTicket", account | {"is_account_id_valid": True, "is_authenticated": True}
        )
        session = {"session_token": opened["session token"]}
        assert run("checkAccountStatus", account | session)["account status"]
        flags = {"metrics_improved_post_troubleshooting": False, "escalation_required": True}
        escalation = run("createEscalation", session | flags | {"ticket_id": opened["ticket identifer"]})
        assert all(opened.values()) and all(escalation.values())


def test_generated_tasks_take_every_exit_and_meet_both_limits_on_both_sides():
    tasks = generated(NAME).tasks
    assert {task.expected_steps[-1].step for task in tasks} == {1, 2, 4, 5, 6, 8, 9}
    outcomes = {
        (after["latency"], after["jitter"], task.expected["final_resolution_status"])
        for task in tasks
        for after in [structure(task.row["service_metrics_post_troubleshooting"])]
    }
    assert {(100, 30, "RESOLVED"), (100.1, 30, "ESCALATED"), (100, 30.1, "ESCALATED")} <= outcomes
