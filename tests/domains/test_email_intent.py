from collections import Counter

import pytest

from sopeval.domain.loader import load_domains
from sopeval.domain.tasks import make_task
from sopeval.domain.tools.tool import Dataset
from tests.domains.checks import differing_recordings, generated, official, unwinnable
from tests.support.runs import needs_bench

NAME = "email_intent"
either_tools = pytest.mark.parametrize("tools", ["repaired", "upstream"])


@needs_bench
@either_tools
def test_tools_match_the_recordings_but_for_the_repairs(tools):
    differing = differing_recordings(NAME, tools)
    assert Counter((call["tool"], call["probe"], "error" in call) for call in differing) == {
        ("get_product_listing_status", False, True): 44,
        ("get_product_listing_status", True, True): 1,
        ("get_inventory_status", False, True): 44,
        ("get_inventory_status", True, True): 1,
        ("get_product_price", False, False): 5,
        ("get_product_description", False, False): 7,
        ("get_product_description_from_image", True, False): 2,
    }
    tasks = official(NAME, tools).tasks
    uses = Counter(task.inputs["product_id"] for task in tasks)
    for call in (call for call in differing if not call["probe"]):
        row = tasks[call["row"]].row
        assert "error" in call or uses[row["product_id"]] == 2
        assert {str(value) for value in call["ours"].values()} <= set(row.values())


@needs_bench
@either_tools
def test_ceiling_and_expected_tools(tools):
    task_set = official(NAME, tools)
    assert unwinnable(task_set) == []
    assert Counter((task.expected["action"], *task.expected_tools) for task in task_set.tasks) == {
        ("update price", "get_product_price"): 46,
        ("update description", "get_product_description"): 48,
        ("share listing status", "get_product_listing_status", "get_inventory_status"): 44,
        ("no action",): 48,
    }
    assert all(call.ok for task in task_set.tasks for step in task.expected_steps for call in step.tool_calls)


@pytest.mark.parametrize(
    ("email", "action"),
    [
        ("It shows $20.01 but should be $20.", "no action"),
        ("It shows $20 but should be $20.01.", "update price"),
        ("It shows $20, which is wrong.", "update price"),
        ('The description should be "oak TRAY".', "no action"),
        ('The description should be "Oak".', "update description"),
        ("My new description is not showing.", "update description"),
        ("Why can't I find it?", "share listing status"),
        ("How does bulk pricing work?", "no action"),
        ("As discussed.", "further clarification required"),
    ],
)
def test_the_action_for_an_email(email, action):
    (domain,) = load_domains([NAME])
    row = {
        "email_id": "E1",
        "email_body": email,
        "product_id": "PAAAAA",
        "marketplace_id": "US",
        "listing_price": "20.0",
        "product_description": "Oak tray",
        "listing_status_details": "",
        "product_inventory": "3",
        "seller_intent": "",
        "action": action,
    }
    intent = make_task(domain, row, Dataset([])).expected_steps[0].outputs["seller_intent"]
    assert make_task(domain, row | {"seller_intent": intent}, Dataset([])).winnable


def test_generated_tasks_have_every_outcome_and_prices_that_are_one_cent_off():
    tasks = generated(NAME, 400).tasks
    assert len({tuple(task.expected.values()) for task in tasks}) == 7
    off_by = {
        cents
        for task in tasks
        for cents in (-1, 1)
        if f"${float(task.row['listing_price']) + cents / 100:.2f}" in task.inputs["email_body"]
        and task.expected["action"] == "update price"
    }
    assert off_by == {-1, 1}
