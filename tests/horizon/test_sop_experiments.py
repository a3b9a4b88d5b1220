"""The generated SOP, and knowing against doing."""

import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sopeval.domain.tasks import Selection, load_tasks
from sopeval.experiments.horizon.plan import HorizonSettings, plan_sums
from sopeval.experiments.horizon.sop_length import chain_domain, plan_chains
from sopeval.experiments.knowing.plan import plan_knowing
from sopeval.experiments.knowing.probes import ORDER, TOOLS_FIELD
from sopeval.runner.settings import RunSettings
from tests.support.endpoint import call, faithful, say
from tests.support.runs import table, trials

FULFIL = {"tool": "make_fulfillment_decision"}


@settings(max_examples=15)
@given(st.integers(5, 60), st.sampled_from([0, 0.3, 1]), st.integers(0, 5))
def test_a_generated_sop_has_the_shape_asked_for_and_leads_to_its_labels(steps, branching, seed):
    domain = chain_domain(steps, branching, seed)
    assert len(domain.sop.steps) == steps
    assert sum(bool(step.branches) for step in domain.sop.steps) == round(branching * (steps - 3))
    tasks = load_tasks(domain, Selection(source="generated", limit=12)).tasks
    assert all(task.winnable for task in tasks)
    assert len({task.expected["receipt"] for task in tasks}) > 10
    paths = {tuple(step.step for step in task.expected_steps) for task in tasks}
    assert (len(paths) > 1) == bool(branching)


def test_every_step_mode_can_carry_a_branching_sop(cli):
    modes = "prompt mcp prompt-meta chunked mcp-lookahead mcp-verified mcp-scoped planner"
    flags = " ".join(f"--mode {mode}" for mode in modes.split())
    line = "horizon --experiment sop --model reference --steps 12 --branching 0.5 --samples 2 --out run"
    assert cli(f"{line} {flags}").status == 0
    assert [row["grounded_tsr"] for row in table(cli, "run", "sop_length")] == [1] * 8
    assert len(table(cli, "run", "summary")) == 8


def test_only_scoped_delivery_keeps_input_tokens_linear(cli):
    assert (
        cli("horizon --experiment sop --model reference --steps 20 --steps 200 --samples 1 --out run").status
        == 0
    )
    growth = {row["mode"]: row["growth"] for row in table(cli, "run", "sop_horizon")}
    assert growth["mcp-scoped"] == pytest.approx(1, abs=0.02)
    assert min(growth["prompt"], growth["mcp"]) > 1.7


def test_a_worker_can_be_sent_each_plan():
    models = [{"name": "reference"}]
    asked = HorizonSettings(models=models, samples=2, steps=[5], turns=2)
    for plan in (plan_sums(asked), plan_chains(asked), plan_knowing(RunSettings(models=models, limit=2))):
        assert list(pickle.loads(pickle.dumps(plan)).keys("reference")) == list(plan.keys("reference"))


def test_the_facts_handed_over_are_enough_in_every_domain(cli):
    assert cli("knowing --model reference --domain all --limit 4 --out run").status == 0
    assert {(row["says"], row["does"]) for row in table(cli, "run", "knowing")} == {(1, 1)}


def test_a_plan_takes_its_branches_on_judgements_that_are_supplied(cli):
    domains = "--domain customer_service --domain video_classification"
    assert cli(f"knowing --model reference {domains} --limit 8 --out run").status == 0
    assert {(row["plans"], row["plan_runs"]) for row in table(cli, "run", "knowing")} == {(1, 1)}
    planned = [trial for trial in trials() if trial["mode"] == "knowing-plan-2"]
    assert all({call["name"] for call in t["tool_calls"]} == set(t["expected_tools"]) for t in planned)


def knowing(cli, endpoint, plan, does=faithful, named=None):
    """The model reads the decision out of the facts, and replies with `plan` when asked for one."""

    def respond(request):
        task = request["messages"][1]["content"]
        if ORDER in task:
            return say(plan)
        if TOOLS_FIELD not in json.dumps(request["tools"]):
            return does(request)
        facts = {
            f["tool"]: f["result"] for f in map(json.loads, (n for n in task.split("\n") if n[:1] == "{"))
        }
        stated = {TOOLS_FIELD: named or list(facts), "expected_output": facts[FULFIL["tool"]]["decision"]}
        return call("submit_answer", **stated)

    server = endpoint(respond)
    result = cli(f"knowing --model m --base-url {server.url} --limit 6 --out run")
    assert result.status == 0, result.err
    return table(cli, "run", "knowing")[0]


def plan(**changes):
    needs = {
        "check_inventory": "product_id quantity_requested",
        "validate_customer": "customer_id order_total",
        "calculate_shipping": "destination_zip package_weight shipping_speed",
        "make_fulfillment_decision": "inventory_status customer_status shipping_cost order_priority",
    }
    calls = [
        {"tool": tool, "arguments": {n: changes.get(n, f"${n}") for n in names.split()}}
        for tool, names in needs.items()
    ]
    return f"Here it is:\n```json\n{json.dumps(calls, indent=1)}\n```"


def test_a_model_that_knows_but_does_not_act_shows_the_gap(cli, endpoint):
    row = knowing(cli, endpoint, plan(), does=lambda _: call("submit_answer", expected_output="reject"))
    assert (row["says"], row["plans"], row["plan_runs"], row["does"], row["says_but_fails"]) == (
        1,
        1,
        1,
        0,
        1,
    )
    gaps = {row["between"]: (row["gap"], row["p_value"]) for row in table(cli, "run", "knowing_gaps")}
    assert gaps == {"says - does": (1, 1 / 32), "plans - does": (1, 1 / 32), "says - plans": (0, 1)}
    assert [row["trials"] for row in table(cli, "run", "summary")] == [6]


@pytest.mark.parametrize(
    ("written", "runs", "first_failure"),
    [
        (plan(shipping_cost=1234), 1, None),
        (plan(order_total="$nothing"), 0, 2),
        ("I would check the stock.", 0, None),
    ],
    ids=["guessed value", "unknown name", "no plan"],
)
def test_a_plan_must_make_the_required_calls(cli, endpoint, written, runs, first_failure):
    row = knowing(cli, endpoint, written, named=["check_inventory"])
    assert (row["says"], row["plans"], row["plan_runs"], row["does"]) == (0, 0, runs, 1)
    assert {t["measures"]["first_failure"] for t in trials() if t["mode"] == "knowing-plan-2"} == {
        first_failure
    }


def test_every_experiment_has_its_figure(cli):
    small = "--model reference --samples 2 --out run"
    for flags in [
        "window --turns 3",
        "vote --turns 3 --keys-per-turn 2",
        "self-conditioning --turns 3",
        "single-turn",
        "sop --steps 5",
    ]:
        assert cli(f"horizon {small} --experiment {flags}").status == 0
    assert cli("knowing --model reference --limit 2 --out run").status == 0
    assert cli("run --model reference --limit 2 --repeats 2 --mode prompt --out run").status == 0
    assert cli("report run --figures figures").status == 0
    drawn = {path.stem.removeprefix("horizon_") for path in Path("figures").glob("horizon*.svg")}
    assert drawn == {
        "horizon",
        "window",
        "vote",
        "self_conditioning",
        "single_turn",
        "sop",
        "knowing",
        "selection",
    }
