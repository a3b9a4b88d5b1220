"""`sopeval.run`, as a notebook or a script calls it."""

import asyncio
import re
import signal
import threading
from pathlib import Path

import pytest

import sopeval
from tests.support.endpoint import STALL, error, faithful
from tests.support.runs import ROOT, trials


def test_it_writes_the_records_that_the_command_does(cli):
    found = sopeval.run("api", models="reference", domains="email_intent", limit=4, faults={"timeout": 0.3})
    cli("run --model reference --domain email_intent --limit 4 --fault timeout=0.3 --out command")

    def stable(folder):
        records = [trial | {"latency_s": 0, "transcript_at": 0} for trial in trials(folder)]
        return sorted(records, key=lambda trial: (trial["task_id"], trial["mode"]))

    assert stable("api") == stable("command")
    assert len(found.frame) == 8
    assert "0 trials to run" in cli("run --config", _study(), "--out", "api").err


def _study():
    lines = ['models = "reference"', 'domains = ["email_intent"]', "limit = 4", "faults = { timeout = 0.3 }"]
    Path("study.toml").write_text("\n".join(lines))
    return "study.toml"


def test_keywords_override_a_study_file():
    frame = sopeval.run("run", config=_study(), limit=1, modes=("chunked",)).frame
    assert frame[["domain", "mode"]].to_numpy().tolist() == [["email_intent", "chunked"]]


def test_it_works_inside_a_running_loop_with_a_users_async_tool(cli, endpoint, capsys):
    cli("init refunds")
    tools = Path("refunds/tools.py")
    tools.write_text(tools.read_text().replace("def get_risk", "async def get_risk"))
    model = {"name": "m", "base_url": endpoint(faithful).url}

    async def cell():
        return sopeval.run("run", models=model, domains=Path("refunds"), modes=["mcp-scoped"], quiet=True)

    summary = sopeval.build_table(asyncio.run(cell()), "summary").to_frame()
    assert summary[["model", "errors", "grounded_tsr"]].to_numpy().tolist() == [["m", 0, 1.0]]
    assert any(
        call["name"] == "get_risk" and call["ok"] for trial in trials() for call in trial["tool_calls"]
    )
    assert capsys.readouterr() == ("", "")


def test_an_interrupt_keeps_the_finished_trials_and_frees_the_folder(endpoint):
    def interrupting(request):
        if len(trials()) == 3 and not pressed:
            pressed.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return STALL
        return faithful(request)

    pressed = []
    settings = {"models": {"name": "m", "base_url": endpoint(interrupting).url}, "limit": 3, "concurrency": 1}
    with pytest.raises(KeyboardInterrupt):
        sopeval.run("run", **settings)
    kept = trials()
    assert len(kept) == 3
    assert len(sopeval.run("run", **settings).frame) == 6
    assert (trials()[:3], len(trials())) == (kept, 6)


def test_trials_in_error_come_back_with_a_notice_and_a_stopped_model_raises(endpoint, capsys):
    model = {"name": "m", "base_url": endpoint(lambda _: error(400, "odd")).url}
    assert list(sopeval.run("run", models=model, limit=1, quiet=True).frame["status"]) == ["error"] * 2
    assert "2 trials ended in an error" in capsys.readouterr().err
    with pytest.raises(sopeval.UsageError, match="access refused"):
        sopeval.run("run", models=model | {"base_url": endpoint(lambda _: error(401)).url}, limit=1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "reference"}, "`model` is not a known setting. Write `models`."),
        ({"models": "reference", "max_tokens": 9}, "`max_tokens` is a setting of a model"),
        ({"models": "reference", "limit": 0}, "`limit`"),
        ({"models": "reference", "modes": "mpc"}, "Did you mean 'mcp'?"),
        ({"config": "none.toml"}, "Cannot read none.toml"),
    ],
)
def test_bad_input_is_named_and_makes_no_folder(settings, words):
    with pytest.raises(sopeval.UsageError, match=re.escape(words)):
        sopeval.run("run", **settings)
    assert not Path("run").exists()


def test_the_manuals_page_runs_as_one_notebook(endpoint):
    page = (ROOT / "docs" / "python.md").read_text()
    names = {}
    for cell in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(cell.replace("http://127.0.0.1:8080/v1", endpoint(faithful).url), names)
    assert set(names["lift"]["mode"]) == {"mcp-scoped"} and names["trials"].frame["correct"].all()
    assert all(f"`{name}`" in page for name in sopeval.__all__)
