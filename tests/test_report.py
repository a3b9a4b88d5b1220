"""`sopeval report`, against figures worked out independently."""

import csv
import io
from pathlib import Path

import pytest

from tests.support.runs import assert_refused, table, trial, write_trials

# Tasks that succeed under both modes, only mcp, only prompt, and neither.
COUNTS = {"A": (20, 12, 3, 5), "B": (70, 4, 8, 18), "C": (27, 0, 0, 3)}


def paired_trials():
    records = []
    for domain, counts in COUNTS.items():
        kinds = [(True, True), (False, True), (True, False), (False, False)]
        outcomes = [kind for kind, count in zip(kinds, counts, strict=True) for _ in range(count)]
        for task, (prompt, mcp) in enumerate(outcomes):
            records += [trial(task, "prompt", prompt, domain=domain), trial(task, "mcp", mcp, domain=domain)]
    return records


def test_lift_matches_the_worked_example(cli):
    rows = {row["domain"]: row for row in table(cli, write_trials(paired_trials()), "lift")}
    columns = ["pairs", "baseline_tsr", "lift", "ci_low", "ci_high", "p_value", "p_holm"]
    expected = {
        "A": [40, 0.575, 0.225, 0.0331, 0.3955, 0.0352, 0.1055],
        "B": [100, 0.78, -0.04, -0.1107, 0.0323, 0.3877, 0.7754],
        "C": [30, 0.9, 0, -0.0866, 0.0866, 1, 1],
        "ALL": [170, 128 / 170, 0.0294, -0.0321, 0.0903, 0.4421, 0.4421],
        "MEAN": [170, 0.7517, 0.0617, -0.0055, 0.1265],
    }
    assert list(rows) == list(expected)
    for domain, values in expected.items():
        assert [rows[domain][name] for name in columns[: len(values)]] == pytest.approx(values, abs=1e-4)


def test_summary_separates_raw_from_grounded(cli):
    records = [
        trial(1, called=["run_sop", "a", "b", "submit_answer"]),
        trial(2, called="ab"),
        trial(3, called="aa"),
        trial(4, called="z"),
        trial(5, correct=False, called="ab"),
        trial(6, status="error", correct=False),
        trial(1, domain="e", expected="", called=""),
    ]
    (row,) = table(cli, write_trials(records), "summary")
    expected = {
        "trials": 6,
        "errors": 1,
        "raw_tsr": 5 / 6,
        "grounded_tsr": 4 / 6,
        "ungrounded_rate": 1 / 6,
        "ungrounded_share": 1 / 5,
        "adherence": 5 / 6,
        "acc_given_adherent": 4 / 5,
        "path_consistency": (3 / 4 + 1) / 2,
        "distinct_paths": (2 + 1) / 2,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert [row["grounded_tsr"] for row in table(cli, "trials.jsonl", "cells", "--threshold", 1)] == [
        0.4,
        1.0,
    ]


def test_lift_uses_complete_pairs_and_the_last_line_of_a_key(cli):
    records = [trial(1, correct=False), trial(1), trial(1, "mcp"), trial(2, correct=False)]
    records += [trial(3, correct=False), trial(3, "mcp", status="error")]
    row = table(cli, write_trials(records), "lift")[0]
    assert (row["pairs"], row["baseline_tsr"], row["lift"]) == (1, 1.0, 0.0)


def test_repeats_count_as_one_task(cli):
    records = [
        trial(t, m, m == "mcp", repeat=r) for t in range(3) for m in ("prompt", "mcp") for r in range(5)
    ]
    row = table(cli, write_trials(records), "lift")[0]
    assert (row["pairs"], row["p_value"]) == (3, 0.25)


def test_thresholds_rescore_the_same_trials(cli):
    rows = table(cli, write_trials([trial(1, called="a"), trial(1, "mcp")]), "thresholds")
    lifts = {row["threshold"]: row["lift"] for row in rows}
    assert (lifts[0.25], lifts[0.5], lifts[0.75], lifts[1]) == (0, 0, 1, 1)


def test_cost_counts_failures_and_an_unknown_is_null(cli):
    usage = {"input_tokens": 10, "output_tokens": 2}
    records = [
        trial(1, cost_usd=0.01, usage=usage, latency_s=1),
        trial(2, correct=False, cost_usd=0.03, usage=usage, latency_s=3),
        trial(1, "mcp", cost_usd=0.01),
        trial(2, "mcp"),
    ]
    mcp, prompt = table(cli, write_trials(records), "cost")
    assert [prompt[name] for name in ("input_tokens", "cost_usd", "latency_s", "cost_per_grounded")] == (
        pytest.approx([10, 0.02, 2, 0.04])
    )
    assert (mcp["input_tokens"], mcp["cost_usd"], mcp["cost_per_grounded"]) == (None, None, None)


@pytest.mark.parametrize("name", ["summary", "cells", "lift", "thresholds", "cost"])
def test_every_format_holds_every_table_and_a_name_stays_text(cli, name):
    model = "=SUM(A1)|[red]<b>\x1b[2J"
    path = write_trials(record | {"model": model} for record in paired_trials())
    rows = table(cli, path, name)
    assert rows[0]["model"] == model
    sheet = list(csv.DictReader(io.StringIO(cli(f"report {path} --table {name} --format csv").out)))
    assert (len(sheet), list(sheet[0])) == (len(rows), list(rows[0]))
    assert sheet[0]["model"].startswith("'=SUM")
    text = cli(f"report {path} --table {name}").out
    assert "=SUM(A1)|[red]<b>\\x1b[2J" in text
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    assert cli(f"report {path} --table {name} --format markdown --out t.md").out == ""
    assert r"=SUM(A1)\|\[red\]\<b\>" in Path("t.md").read_text()


@pytest.mark.parametrize("records", [[], [trial(1, correct=False, called="")], [trial(1, status="error")]])
def test_a_thin_run_reports_without_nan(cli, records):
    result = cli("report", write_trials(records))
    assert result.status == 0
    assert "nan" not in result.out.lower()


def test_bad_input_is_named(cli):
    path = write_trials([trial(1), {"model": "m"}])
    assert_refused(cli("report", path), "line 2", "domain")
    assert_refused(cli("report nowhere"), "nowhere")
    write_trials([trial(1)])
    assert_refused(cli("report --table lifts", path), "Did you mean 'lift'")
    assert_refused(cli("report --baseline plain", path), "--baseline")
    assert_refused(cli("report --threshold 50", path), "--threshold")
    assert_refused(cli("report --format csv", path), "--table")
