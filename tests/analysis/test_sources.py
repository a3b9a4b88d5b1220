"""Trials from other harnesses, from several runs, and scored again."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from sopeval import load_trials
from sopeval.analysis.schema import served_trial
from tests.analysis.support import assert_has, paired
from tests.support.runs import assert_refused, table, trial, trials, write_trials

RECORDS = [
    trial("01", model="modèle", cost_usd=0.25, usage={"input_tokens": 1200}),
    trial("1", model="modèle", correct=False, called="a", cost_usd=1.5, usage={"input_tokens": 800}),
    trial("2", model="modèle", called="", cost_usd=0.5, usage={"input_tokens": 1000}),
]
CSV = """model,domain,task_id,mode,correct,expected_tools,tool_calls,cost_usd,input_tokens
modèle,d,01,prompt,true,a|b,a|b,0.25,1200
modèle,d,1,prompt,false,a|b,a,1.5,800
modèle,d,2,prompt,true,a|b,,0.5,1000
"""
EXCEL = """sep=;
Results of May;;;;
Model;Domain;Task ID;Mode;Correct;Expected Tools;Tool Calls;Cost USD;Input Tokens;Status;
modèle;d;01;prompt;WAHR;a | b;"[""a"", {""name"": ""b""}]";0,25;1.200;OK;
;;;;;;;;;;
modèle ;d;1;prompt;FALSCH;"a, b";a;1,50;800;;
modèle;d;2;prompt;WAHR;['a', 'b'];[];$0,50;1 000;ok;
"""
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "plain.csv": CSV.encode(),
    "excel.csv": EXCEL.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": CSV.replace(",", "\t").encode("utf-16"),
    "pandas.csv": pd.json_normalize(RECORDS).to_csv().encode("utf-8-sig"),
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "notepad.jsonl": JSONL.replace("\n", "\r\n\r\n").rstrip().encode("utf-8-sig"),
    "ansi.jsonl": JSONL.encode("cp1252"),
    "mac.jsonl": JSONL.replace("\n", "\r").encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(cli, name):
    Path(name).write_bytes(SAVED[name])
    assert_has(table(cli, name, "summary")[0], model="modèle", trials=3, raw_tsr=2 / 3, grounded_tsr=1 / 3)
    assert_has(table(cli, name, "cost")[0], cost_usd=0.75, input_tokens=1000)


def test_a_workbook_reads_the_same(cli):
    sheet = pd.read_csv(io.StringIO(CSV), dtype={"task_id": str})
    sheet.to_excel("trials.xlsx", index=False)
    Path("trials.csv").write_text(CSV, encoding="utf-8")
    assert table(cli, "trials.xlsx", "cost") == table(cli, "trials.csv", "cost")


@pytest.mark.parametrize(
    ("separator", "cells", "mean"),
    [
        (";", ["1,500", "0,5"], 1),
        ("\t", ["1,5", "0,5"], 1),
        ("\t", ["1.500", "0.5"], 1),
        ("\t", ["1,500", "0.5"], None),
        (";", ["1.500", "0,5"], None),
        ("\t", ["1.234,5", "1,234.5"], None),
    ],
)
def test_a_decimal_comma_is_read_unless_it_is_ambiguous(cli, separator, cells, mean):
    header = "model domain task_id mode correct expected_tools tool_calls latency_s\n"
    lines = [f"m d {task} prompt 1 a a {cell}\n" for task, cell in enumerate(cells)]
    Path("t.txt").write_text("".join([header, *lines]).replace(" ", separator))
    if mean is None:
        assert_refused(cli("report t.txt"), "`latency_s`", "decimal point")
    else:
        assert table(cli, "t.txt", "cost")[0]["latency_s"] == mean


def test_another_harnesss_own_fields_do_no_harm(cli):
    calls = [{"type": "function", "function": {"name": "a", "arguments": "{}"}}]
    extras = {"steps": 5, "turns": "many", "experiment": "may", "oddities": [], "answer": "x", "repeat": None}
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    path = write_trials(
        [trial(1, called=calls, usage=usage, latency_s=float("nan")) | extras | {"task_id": 1}]
    )
    assert cli("report --table all", path).status == 0
    assert_has(table(cli, path, "cost")[0], grounded_tsr=1, input_tokens=7, latency_s=None)


def test_a_blank_list_is_empty_unless_the_whole_column_is_blank(cli):
    Path("some.csv").write_text(CSV.replace("true,a|b,,", "true,,,"))
    assert table(cli, "some.csv", "summary")[0]["adherence"] == 1
    assert "1 of 3 trials expect no tool" in cli("report some.csv").out
    Path("none.csv").write_text(CSV.replace("e,a|b,", "e,,"))
    assert table(cli, "none.csv", "summary")[0]["adherence"] is None
    assert "Expected tools are unknown for 3 of 3" in cli("report none.csv").out


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CSV.replace("correct", "right"), ["no column named correct"]),
        (CSV.replace("false", "maybe"), ["line 3", "`correct` is 'maybe'"]),
        (CSV.replace("false", ""), ["line 3", "`correct`"]),
        (CSV.replace("1.5", "cheap"), ["line 3", "`cost_usd` is 'cheap'"]),
        (CSV.replace("1.5", "-1"), ["line 3", "cost_usd"]),
        (CSV.replace("0.25", "1").replace("0.5", "1").replace("1.5", '"1,500"'), ["line 3", "decimal point"]),
        (CSV.replace(",d,2,", ",,2,"), ["line 4", "`domain`"]),
        (CSV.replace("a|b,a,", "a|b,[a,"), ["line 3", "`tool_calls`"]),
        (JSONL.replace('"mode": "prompt", ', "", 1), ["line 1", "`mode` is missing"]),
        (JSONL.replace('"correct": false', '"correct": false, "status": "crashed"'), ["line 2", "`status`"]),
        (JSONL + "oops\n", ["line 4", "not a JSON object"]),
        ("[1, 2]", ["not a JSON list of objects"]),
    ],
)
def test_a_bad_row_is_named(cli, content, words):
    Path("bad.txt").write_text(content, encoding="utf-8")
    assert_refused(cli("report bad.txt"), "bad.txt", *words)


def test_no_line_is_dropped_in_silence(cli):
    Path("t.jsonl").write_text(JSONL + JSONL[:-9], encoding="utf-8")
    result = cli("report t.jsonl --table summary --format csv")
    assert "line 6, is cut short" in result.err
    assert "2 trials are replaced by a later line" in result.err
    retried = write_trials([trial(1, status="error"), trial(1)])
    assert cli("report --table summary --format csv", retried).err == ""


def test_two_files_with_one_key_are_repeats(cli):
    first, second = write_trials([trial(1)], "a.jsonl"), write_trials([trial(1, correct=False)], "b.jsonl")
    assert_has(table(cli, first, "summary")[0], trials=1)
    for sources in ([first, second], [second, first, f"./{first}"]):
        result = cli("report --table summary --format json", *sources)
        assert_has(json.loads(result.out)[0], trials=2, raw_tsr=0.5)
        assert "count as further repeats" in result.err


def test_files_that_disagree_on_a_task(cli):
    write_trials([trial(1)], "a.jsonl"), write_trials([trial(1, "mcp", expected="abc")], "b.jsonl")
    assert "differ in their expected tools: d 1." in cli("report a.jsonl b.jsonl").out


def test_a_name_spelt_two_ways_is_pointed_out(cli):
    path = write_trials([trial(1), trial(2, "Prompt")])
    assert "'Prompt' and 'prompt' count as two modes" in cli("report", path).out


def run(cli, out, flags=""):
    assert cli(f"run --model reference --limit 2 --out {out} {flags}").status == 0


def summary_of(cli, sources):
    result = cli(f"report {sources} --table summary --format json")
    return {(row["model"], row["mode"]): row["trials"] for row in json.loads(result.out)}, result.err


def test_runs_are_joined_and_their_differences_named(cli):
    run(cli, "a", "--mode prompt")
    run(cli, "b", "--mode mcp")
    assert summary_of(cli, "a b") == ({("reference", "mcp"): 2, ("reference", "prompt"): 2}, "")
    shutil.copytree("a", "copy")
    counts, warnings = summary_of(cli, "a copy")
    assert (counts, "copies" in warnings) == ({("reference", "prompt"): 2}, True)
    run(cli, "more", "--mode mcp --limit 3")
    assert "task sets of order_fulfillment are not the same" in summary_of(cli, "a more")[1]


def test_runs_of_two_versions_of_an_sop_are_never_pooled(cli):
    for folder, mode in (("before", "prompt"), ("after", "prompt"), ("other", "mcp")):
        run(cli, folder, f"--mode {mode}")
    manifest = json.loads(Path("after/run.json").read_text())
    manifest["domains"]["order_fulfillment"]["sop_hash"] = "revised"
    Path("after/run.json").write_text(json.dumps(manifest))
    assert "SOP of order_fulfillment" in summary_of(cli, "after other")[1]
    counts, _ = summary_of(cli, "before after")
    assert counts == {("reference (after)", "prompt"): 2, ("reference (before)", "prompt"): 2}


def test_rescoring_reads_the_transcripts(cli):
    run(cli, "run")
    misread = {"answer": None, "correct": False, "status": "no_answer"}
    first, *rest = (record | misread for record in trials())
    write_trials([first | {"expected": {"expected_output": "a corrected truth"}}, *rest], "run/trials.jsonl")
    stored = Path("run/trials.jsonl").read_bytes()
    assert [row["raw_tsr"] for row in table(cli, "run", "summary")] == [0, 0]
    assert sorted(row["raw_tsr"] for row in table(cli, "run", "summary", "--rescore")) == [0.5, 1]
    assert "rescoring changed 3 of 4" in cli("report run --rescore").out
    assert Path("run/trials.jsonl").read_bytes() == stored
    Path("run/transcripts.jsonl").unlink()
    assert_refused(cli("report run --rescore"), "transcripts.jsonl")


def test_rescoring_mends_another_harnesss_substring_match(cli):
    records = [trial(1) | {"expected": "resolved", "answer": "unresolved"}, trial(2)]
    assert table(cli, write_trials(records), "summary", "--rescore")[0]["raw_tsr"] == 0.5
    assert "1 trials lack `expected`" in cli("report trials.jsonl --rescore").out


def test_winnable_and_the_papers_pool_choose_trials(cli):
    records = [trial(1, winnable=True), trial(2, correct=False, winnable=False)]
    records += [
        trial(1, domain=d, winnable=True) for d in ("video_annotation", "warehouse_package_inspection")
    ]
    path = write_trials(records)
    assert_has(table(cli, path, "summary", "--winnable")[0], trials=3, raw_tsr=1)
    assert_has(table(cli, path, "summary", "--pool", "paper")[0], trials=2, raw_tsr=0.5)
    assert_refused(cli("report --winnable", write_trials([trial(1)])), "--winnable")


def test_expected_tools_from_most_correct_prompt_trials(cli):
    teachers = {"k": "abz", "l": "ab", "m": "a"}
    records = [trial(1, model=model, called=called) for model, called in teachers.items()]
    records += [trial(1, model="n", correct=False, called="z"), trial(1, "mcp", called="bzz")]
    records += [trial(2, "mcp", called="ab"), trial(1, "mcp", domain="untaught")]
    path = write_trials(record | {"expected_tools": None} for record in records)
    cells = table(cli, path, "cells", "--expected-tools", "majority", "--threshold", 1)
    assert [row["adherence"] for row in cells] == [1, 1, 0.5, 0, None, 0]
    no_teacher = write_trials(paired((0, 1, 0, 0)))
    assert_refused(cli("report --expected-tools majority", no_teacher), "correct trials under prompt")


def test_an_experiments_records_stay_out_of_the_ordinary_tables(cli):
    other = {"model": "m", "domain": "x", "task_id": "1", "mode": "y", "correct": False}
    path = write_trials([trial(1), other | {"experiment": "new", "measures": {}}])
    assert [(row["mode"], row["trials"]) for row in table(cli, path, "summary")] == [("prompt", 1)]


@pytest.mark.parametrize(
    "call",
    [
        {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"id": "A7"}'}},
        {"type": "function_call", "name": "look", "arguments": '{"id": "A7"}'},
        {"type": "tool_use", "name": "look", "input": {"id": "A7"}},
        {"name": "look", "arguments": {"id": "A7"}, "step": "first", "error": {}},
    ],
)
def test_a_call_in_a_providers_form_is_judged_by_its_arguments(tmp_path, call):
    right, wrong = ({"name": "look", "arguments": {"id": value}} for value in ("A7", "B8"))
    pairs = [(call, right), (right, call), (call, wrong), (wrong, call), ("look", call)]
    row = {"model": "m", "domain": "d", "mode": "prompt", "correct": True, "expected_tools": ["look"]}
    rows = [
        row | {"task_id": task, "tool_calls": [made], "expected_steps": [{"tool_calls": [due]}]}
        for task, (made, due) in enumerate(pairs)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    misses = load_trials(tmp_path / "rows.json").frame["strict_miss"]
    assert list(misses.fillna("none")) == ["none", "none", *["wrong_argument"] * 3]


def test_a_row_of_an_audit_trail_is_typed_without_a_score():
    calls = [{"name": "run_sop"}, {"name": "a", "arguments": {}, "result": "{}"}, {"name": "b"}]
    row = {"model": "client", "domain": "d", "task_id": "1", "mode": "mcp", "status": None}
    served = served_trial(row | {"tool_calls": calls}, "trials.jsonl, line 1")
    assert not {"correct", "status"} & served.model_fields_set
    recorded = [(call.name, call.result, "arguments" in call.model_fields_set) for call in served.tool_calls]
    assert recorded == [("a", "{}", True), ("b", None, False)]
