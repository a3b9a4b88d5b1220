"""`sopeval run`: choosing tasks, refusing bad input, and resuming."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from sopeval.core.records import DeliveredStep, ExpectedStep, ScoredTurn, ToolCall, Transcript, Trial, Usage
from sopeval.core.store.manifest import DomainEntry, Manifest
from sopeval.domain.loader import builtin_domains
from sopeval.models.base import ModelSettings, Prices
from sopeval.runner.settings import Study
from tests.support.endpoint import Http, faithful
from tests.support.runs import ROOT, assert_refused, table, trial, trials, write_trials

REFERENCE = "run --model reference --out run"
COLUMNS = "product_id,sds_label_text,handling_and_storage_guidelines,transportation_requirements,"
COLUMNS += (
    "disposal_guidelines,sds_label_score,handling_score,transportation_score,disposal_score,hazard_class"
)


def write_data(folder="data", count=20):
    path = Path(folder, "dangerous_goods", "test_set_with_outputs.csv")
    path.parent.mkdir(parents=True)
    rows = [f"P_{n:05d},a,b,c,d,1,1,1,1,Hazard Class {'B' if n == 0 else 'A'}" for n in range(count)]
    path.write_text("\n".join([COLUMNS, *rows]))
    return path


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model reference --domain order_fulfilment", ["Did you mean 'order_fulfillment'"]),
        ("--model reference --mode mpc", ["'mpc'", "prompt"]),
        ("--model gpt", ["'gpt'", "--base-url"]),
        ("--model nobody/gpt", ["'nobody'"]),
        ("--model anthropic/claude", ["ANTHROPIC_API_KEY"]),
        ("--model m --base-url http://127.0.0.1:1 --api-key-env MY_KEY", ["MY_KEY"]),
        ("--model m --base-url localhost:80", ["--base-url"]),
        ("--base-url http://127.0.0.1:1", ["--model"]),
        ("--model reference --data nowhere", ["--data", "nowhere"]),
        ("--model reference --data .", ["order_fulfillment/test_set_with_outputs.csv"]),
        ("--model reference --tasks official", ["--data"]),
        ("--model reference --fault slow=0.1", ["--fault", "'slow'", "rate_limit"]),
        ("--model reference --fault empty", ["--fault", "KIND=RATE"]),
        ("--model reference --price 1", ["--price"]),
        ("--model reference --price 1,-2", ["--price"]),
        ("--model reference --executor-model reference", ["--mode planner"]),
        ("--config nowhere.toml", ["nowhere.toml"]),
        ("--model reference --limit 0", ["--limit"]),
        ("--model reference --limit 99999999", ["--limit"]),
        ("--model reference --temperature hot", ["--temperature"]),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_folder(cli, flags, words):
    result = cli(f"run --out run {flags}")
    assert_refused(result, *words)
    assert len(result.err.splitlines()) == 1
    assert not Path("run").exists()


def test_an_endpoint_that_is_down_stops_the_run(cli):
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_but_deaf.getsockname()[1]}/v1"
        assert_refused(cli(f"run --model m --base-url {url}"), url)


@pytest.mark.parametrize(("status", "word"), [(401, "OPENAI_API_KEY"), (404, "--model")])
def test_a_refused_key_or_name_stops_the_run_and_the_key_stays_secret(
    cli, endpoint, monkeypatch, status, word
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    server = endpoint(lambda _: Http(status, {"error": {"message": "No: sk-very-secret"}}))
    result = cli(f"run --model m --base-url {server.url} --concurrency 2 --out run")
    assert_refused(result, word)
    assert server.headers[0]["Authorization"] == "Bearer sk-very-secret"
    assert len(server.requests) <= 2
    assert "sk-very-secret" not in result.err + "".join(path.read_text() for path in Path("run").iterdir())


def test_litellm_reaches_a_provider_and_prices_the_trial(cli, endpoint, monkeypatch):
    server = endpoint(faithful)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-anything")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert cli("run --model openai/gpt-4o-mini --model openai/unpriced --limit 2 --out run").status == 0
    assert [(record["correct"], record["pa_coverage"]) for record in trials()] == [(True, 1.0)] * 8
    costs = {(row["model"], row["mode"]): row["cost_usd"] for row in table(cli, "run", "cost")}
    assert costs["openai/gpt-4o-mini", "prompt"] == pytest.approx(5 * (100 * 0.15 + 10 * 0.6) / 1e6)
    assert costs["openai/unpriced", "prompt"] is None


def test_trials_run_at_once(cli, endpoint):
    together = threading.Barrier(4, timeout=30)

    def respond(request):
        if len(request["messages"]) == 2:
            together.wait()
        return faithful(request)

    assert (
        cli(f"run --model m --base-url {endpoint(respond).url} --limit 2 --concurrency 4 --out run").status
        == 0
    )
    assert not together.broken


@pytest.mark.parametrize("folder", ["data", "data/src/amazon_sop_bench/benchmarks/data"])
def test_official_tasks_come_from_a_data_folder_or_a_checkout(cli, monkeypatch, folder):
    write_data(folder)
    monkeypatch.setenv("SOPEVAL_DATA", "data")
    result = cli(f"{REFERENCE} --domain dangerous_goods")
    assert "20 official tasks" in result.err
    assert "scripted executor, not a model" in result.out
    assert [row["raw_tsr"] for row in table(cli, "run", "summary")] == [0.95, 0.95]


def test_limit_split_and_winnable_choose_tasks(cli):
    write_data()

    def ids(flags):
        shutil.rmtree("run", ignore_errors=True)
        assert cli(f"{REFERENCE} --domain dangerous_goods --data data --mode prompt {flags}").status == 0
        return {record["task_id"] for record in trials()}

    assert ids("--limit 3") < ids("--limit 6") != ids("--limit 6 --seed 1")
    dev, test = ids("--split dev"), ids("--split test --seed 1")
    assert (len(dev | test), dev & test) == (20, set())
    assert (dev | test) - ids("--winnable") == {"P_00000"}


def test_a_repeated_task_id_is_named_with_its_lines(cli):
    path = write_data()
    path.write_text(path.read_text().replace("P_00005", "P_00001"))
    assert_refused(cli(f"{REFERENCE} --domain dangerous_goods --data data"), "line 7", "line 3")


def test_running_again_does_only_what_is_new(cli):
    cli(f"{REFERENCE} --limit 2 --mode prompt")
    before = trials()
    result = cli(f"{REFERENCE} --limit 3 --repeats 2")
    assert "10 trials to run, 2 already done" in result.err
    assert trials()[:2] == before
    assert len({(r["task_id"], r["mode"], r["repeat"]) for r in trials()}) == len(trials()) == 12
    assert (
        len(json.loads(Path("run/run.json").read_text())["domains"]["order_fulfillment"]["task_hashes"]) == 3
    )


@pytest.mark.parametrize(("cut", "redone"), [(1, 0), (40, 1)])
def test_a_torn_last_line_costs_at_most_that_trial(cli, cut, redone):
    cli(f"{REFERENCE} --limit 2")
    path = Path("run/trials.jsonl")
    path.write_bytes(path.read_bytes()[:-cut])
    assert sum(row["trials"] for row in table(cli, "run", "summary")) == 4 - redone
    assert f"{2 + redone} trials to run" in cli(f"{REFERENCE} --limit 3").err
    assert len(trials()) == 6


def test_an_error_is_in_no_rate_and_is_tried_again(cli, endpoint):
    broken = [True]

    def respond(request):
        if broken and "run_sop" in json.dumps(request["tools"]):
            return Http(400, {"error": {"message": "refused"}})
        return faithful(request)

    line = f"run --model m --base-url {endpoint(respond).url} --limit 2 --out run"
    assert cli(line).status == 1
    mcp = table(cli, "run", "summary")[0]
    assert (mcp["trials"], mcp["errors"], mcp["raw_tsr"]) == (0, 2, None)
    broken.clear()
    assert cli(line).status == 0
    assert [(row["trials"], row["errors"]) for row in table(cli, "run", "summary")] == [(2, 0), (2, 0)]
    assert len(trials()) == 6


def test_a_changed_setting_or_sop_is_refused(cli):
    shutil.copytree(builtin_domains()["order_fulfillment"], "mine")
    line = f"{REFERENCE} --domain mine --limit 1"
    assert cli(line).status == 0
    assert_refused(cli(f"{line} --max-tokens 9"), "max_tokens of reference was 4096, and is now 9")
    sop = Path("mine/order_fulfillment.sop.md")
    sop.write_text(sop.read_text().replace("all four steps", "each step"))
    assert_refused(cli(line), "the SOP of mine has changed")
    assert len(trials()) == 2


def test_help_imports_nothing_heavy():
    code = "import sys; from sopeval.cli.main import make_parser; make_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "sopeval.cli.commands.run" in loaded
    assert not {"pandas", "scipy", "litellm", "openai", "mcp", "torch", "pydantic"} & set(loaded)


def test_a_run_imports_the_mcp_sdk_only_for_a_mode_that_needs_it(tmp_path):
    code = """
import sys, pydantic
from sopeval.cli.main import main
assert main(["run", "--model", "reference", "--limit", "1", "--mode", sys.argv[1], "--out", sys.argv[1]]) == 0
class Later(pydantic.BaseModel):
    field: int
print("mcp" in sys.modules, Later.__pydantic_complete__)
"""
    for mode, expected in {"prompt": "False True", "mcp": "True True"}.items():
        printed = subprocess.check_output([sys.executable, "-c", code, mode], text=True, cwd=tmp_path)
        assert printed.splitlines()[-1] == expected


def test_the_verdict_of_a_short_run_needs_no_part_of_scipy(tmp_path):
    path = tmp_path / "trials.jsonl"
    wins = {"prompt": range(6), "mcp": range(6, 9)}
    write_trials(
        [trial(n, mode=mode, correct=n in won) for n in range(9) for mode, won in wins.items()], path
    )
    code = "import sys; from sopeval.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, "report", path], text=True)
    assert "Too few tasks" in " ".join(printed.split())
    assert "scipy.special" not in printed.split()


def test_the_manual_names_every_field_and_setting():
    stored = (
        Trial,
        Usage,
        ToolCall,
        DeliveredStep,
        ExpectedStep,
        ScoredTurn,
        Transcript,
        Manifest,
        DomainEntry,
    )
    for page, kinds in {
        "run-folder": stored,
        "models": [ModelSettings, Prices],
        "large-runs": [Study],
    }.items():
        text = (ROOT / "docs" / f"{page}.md").read_text()
        assert [
            name
            for kind in kinds
            for name, field in kind.model_fields.items()
            if not field.exclude
            if f"`{name}`" not in text
        ] == []


def test_a_run_refuses_an_sop_with_lint_errors_unless_told_not_to(cli):
    shutil.copytree(builtin_domains()["order_fulfillment"], "mine")
    sop = Path("mine/order_fulfillment.sop.md")
    sop.write_text(sop.read_text().replace("MUST call `check_inventory`", "MUST call `check_inventry`"))
    assert_refused(cli(f"{REFERENCE} --domain mine --limit 1"), "--no-lint")
    assert cli(f"{REFERENCE} --domain mine --limit 1 --no-lint").status == 0


def test_runs_that_start_in_the_same_second_get_a_folder_each(cli, monkeypatch):
    times = (datetime(2026, 1, 1, microsecond=part) for part in (9, 10))
    monkeypatch.setattr("sopeval.cli.options.datetime", SimpleNamespace(now=times.__next__))
    for mode in ("prompt", "chunked"):
        assert cli("run --model reference --limit 1 --mode", mode).status == 0
    modes = [[record["mode"] for record in trials(folder)] for folder in sorted(Path("runs").iterdir())]
    assert modes == [["prompt"], ["chunked"]]
