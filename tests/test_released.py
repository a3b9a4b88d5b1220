"""A run folder that a released sopeval wrote still opens, whole. `released/` holds one of each format."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.runs import table, trials

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(params=["format-1"])
def name(request):
    shutil.copytree(RELEASED / request.param, "run")
    return request.param


def test_its_tables_keep_their_figures(cli, name):
    for title, rows in json.loads((RELEASED / f"{name}.tables.json").read_text()).items():
        for was, now in zip(rows, table(cli, "run", title), strict=True):
            assert {column: now[column] for column in was} == pytest.approx(was)


def test_its_transcripts_are_read(cli, name):
    for trial in trials():
        shown = cli("show run --task", trial["task_id"], "--mode", trial["mode"]).out
        assert "System prompt" in shown and "No transcript" not in shown
    assert "rescoring changed 0 of 6" in cli("report run --rescore").out


def test_it_resumes_and_keeps_its_bill(cli, name):
    before = trials()
    same = "run --model reference --tasks generated --fault timeout=0.2 --price 1,2 --out run"
    modes = ["--mode=prompt", "--mode=mcp", "--mode=mcp-scoped"]
    finished = cli(same, *modes, "--limit", 2)
    assert "0 trials to run, 6 already done" in finished.err and "has cost $0.0568" in finished.err
    assert "Earlier trials ran under sopeval 0.1.0" in finished.err
    assert cli(same, *modes, "--limit", 3).status == 0
    assert (trials()[:6], len(trials())) == (before, 9)


def test_a_report_says_when_its_runs_had_other_prompts(cli, name):
    cli("run --model reference --tasks generated --fault timeout=0.2 --limit 2 --mode chunked --out new")
    assert "ran under sopeval 0.1.0 and" in " ".join(cli("report run new").out.split())
