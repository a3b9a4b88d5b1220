"""What a run will cost, may cost, and has cost."""

import io
import re
from pathlib import Path

import pytest
from rich.console import Console

from sopeval.core.store.spend import Spend, read_spend
from sopeval.core.store.writer import is_grounded
from sopeval.runner import batch, progress
from sopeval.runner.progress import ModelQueue, RunState
from tests.support.endpoint import completion, error, faithful, in_turn, say
from tests.support.runs import trials

A_CENT_A_REPLY = "--price 100,0"


def run_line(server, flags=""):
    return f"run --model m --base-url {server.url} --out run {flags}"


def test_max_cost_stops_below_the_limit_wastes_nothing_and_resumes(cli, endpoint):
    server = endpoint(faithful)
    line = run_line(server, f"{A_CENT_A_REPLY} --limit 10 --concurrency 20")
    result = cli(f"{line} --max-cost 0.7")
    assert result.status == 1
    assert "Stopped at --max-cost" in result.err
    spent = len(server.requests)
    assert 60 <= spent <= 70
    assert sum(record["cost_usd"] for record in trials()) == pytest.approx(spent / 100)
    assert (cli(f"{line} --max-cost 0.7").status, len(server.requests)) == (1, spent)
    assert (cli(f"{line} --max-cost 9").status, len(trials())) == (0, 20)
    assert read_spend(Path("run"))["m"].cost_usd == pytest.approx(len(server.requests) / 100)


def test_max_cost_with_no_price_stops_after_one_trial(cli, endpoint):
    result = cli(run_line(endpoint(faithful), "--max-cost 1"))
    assert result.status == 2
    assert "no price to go by for m" in result.err.splitlines()[-1]
    assert [record["cost_usd"] for record in trials()] == [None]


def test_max_cost_says_that_it_does_not_limit_a_model_that_runs_here(cli):
    result = cli("run --model reference --limit 1 --max-cost 1")
    assert (result.status, "does not limit reference" in result.err) == (0, True)


def test_the_total_holds_what_errors_cost(cli, endpoint):
    server = endpoint(in_turn(faithful, completion(say(""), "error"), error(400), faithful))
    line = run_line(server, f"{A_CENT_A_REPLY} --limit 1 --mode prompt")
    assert cli(line).status == 1
    assert "has cost $0.0700 in all" in cli(line).err
    assert trials()[-1]["cost_usd"] == pytest.approx(0.05)


def test_a_dry_run_calls_no_model_and_a_pilot_sharpens_it(cli, endpoint):
    server = endpoint(faithful)
    line = run_line(server, A_CENT_A_REPLY)

    def figures():
        row = cli(f"{line} --limit 10 --repeats 2 --dry-run").out.splitlines()[1]
        return [float(cell) for cell in re.sub("[$,]", "", row).split()[1:]]

    count, sent, _, cost = figures()
    assert (count, server.requests, Path("run").exists()) == (40, [], False)
    assert cost == pytest.approx(sent / 1e4, rel=0.01)
    cli("run --model reference --limit 10 --repeats 2 --out scripted")
    assert sent == pytest.approx(sum(r["usage"]["input_tokens"] for r in trials("scripted")), rel=0.15)
    cli(f"{line} --limit 2")
    assert figures()[::3] == [36, pytest.approx(9 * sum(record["cost_usd"] for record in trials()))]
    assert "unknown" in cli("run --model m --base-url http://127.0.0.1:1 --dry-run").out


@pytest.mark.parametrize(
    ("limit", "reply", "checks", "warning"),
    [
        (1, say("Hello"), 0, None),
        (2, say("Hello"), 1, "called no tool"),
        (2, say('<tool_call>{"name": "f"}</tool_call>'), 1, "as text"),
        (2, error(500), 1, None),
        (2, faithful, 1, None),
    ],
)
def test_only_a_large_batch_pays_for_a_test_call(cli, endpoint, monkeypatch, limit, reply, checks, warning):
    monkeypatch.setattr(batch, "PREFLIGHT_FROM", 2)
    test_call = in_turn(reply)
    server = endpoint(lambda request: (test_call if len(request["tools"]) == 1 else faithful)(request))
    result = cli(run_line(server, f"--limit {limit} --mode prompt"))
    assert (result.status, sum(len(request["tools"]) == 1 for request in server.requests)) == (0, checks)
    assert warning in result.err if warning else "Warning" not in result.err


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_table_on_a_terminal_and_plain_lines_elsewhere(monkeypatch, terminal):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    screen, name = io.StringIO(), "[red]m\x1b[2J"
    view = progress.ProgressView(
        Console(file=screen, force_terminal=terminal, force_interactive=terminal, width=80)
    )
    spend = Spend(refused=30, lost=7, replies=4, priced=4, known_usd=1.5)
    with view.watching(RunState({name: ModelQueue(total=10, done=4, grounded=3)}, {name: spend})):
        view.tick()
    for shown in ("[red]m\\x1b[2J", "4/10", "75.0%", "$1.50", "37", "0:00:0"):
        assert shown in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == terminal


def test_the_live_view_claims_no_grounding_where_the_expected_tools_are_unknown(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    screen, queue = io.StringIO(), ModelQueue(total=3)
    for coverage in (1.0, None, 1.0):
        queue.add_outcome(is_grounded(True, coverage))
    view = progress.ProgressView(Console(file=screen, force_interactive=False))
    with view.watching(RunState({"m": queue})):
        view.tick()
    assert "trials 3/3, grounded unknown" in screen.getvalue()
