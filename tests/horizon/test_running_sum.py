import json
from collections import Counter
from itertools import accumulate, count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sopeval.experiments.horizon.running_sum import read_total
from tests.horizon.executors import Conversation, answer, erring, horizon
from tests.support.endpoint import Http, completion, say, script
from tests.support.runs import assert_refused, table, trials

FULL = Http(400, {"error": {"message": "This model's maximum context length is 8192 tokens."}})
WORDS = {"maple": 5, "stone": -2, "river": 4}


def dataset(*rollouts, dictionary=WORDS):
    Path("data").mkdir(exist_ok=True)
    Path("data/dictionary.json").write_text(json.dumps(dictionary))
    lines = []
    for keys in map(str.split, rollouts):
        values = [WORDS[key] for key in keys]
        lines.append(json.dumps({"input": keys, "values": values, "output": list(accumulate(values))}))
    Path("data/test.jsonl").write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("reply", "total", "anomaly"),
    [
        ("<answer> 12 </answer>", 12, None),
        ("<ANSWER>+12</ANSWER>", 12, None),
        ("<answer>1,024</answer>", 1024, None),
        ("<answer>\N{MINUS SIGN}1,024</answer>", -1024, None),
        ("<answer>\N{FULLWIDTH DIGIT SEVEN}</answer>", 7, None),
        ("<answer>3</answer> or <answer>4</answer>", 3, "several_answers"),
        ("<answer>3</answer> so <answer>3</answer>", 3, None),
        ("<think><answer>3</answer></think><answer>4</answer>", 4, None),
        ("<think>so far <answer>3</answer>", None, "no_answer_tag"),
        ("The total is 12.", None, "no_answer_tag"),
        ("<answer>3 + 4 = 7</answer>", None, "not_an_integer"),
        ("<answer>12,34</answer>", None, "not_an_integer"),
        ("<answer>1.024</answer>", None, "not_an_integer"),
        ("<answer></answer>", None, "not_an_integer"),
        (f"<answer>{'9' * 5000}</answer>", None, "not_an_integer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_reply_is_read_by_the_stated_rules(reply, total, anomaly):
    reading = read_total(reply)
    assert (reading.total, reading.anomaly) == (total, anomaly)


@given(st.integers(-(10**14), 10**14), st.sampled_from(["{}", "{:,}", "{:+}"]), st.text("ab 1\n-"))
def test_any_integer_is_read_back_whatever_surrounds_it(total, form, prose):
    assert read_total(f"{prose}<answer>{form.format(total)}</answer>{prose}").total == total


def test_a_known_step_accuracy_gives_the_closed_form(cli, endpoint):
    horizon(cli, endpoint(erring(lambda _: 0.9)), "--samples 80 --turns 12")
    (row,) = table(cli, "run", "horizon")
    assert row["horizon_low"] <= 7 <= row["horizon_high"]
    assert row["turn_accuracy"] == pytest.approx(0.9, abs=0.025)
    assert row["predicted_horizon"] in (6, 7, 8)


def test_one_slip_costs_one_turn_and_the_whole_task(cli, endpoint):
    dataset("maple stone river")
    horizon(cli, endpoint(script(answer(5), answer(4), answer(8))), "--dataset data")
    curve = table(cli, "run", "horizon_curve")
    assert [row["turn_accuracy"] for row in curve] == [1, 0, 1]
    assert [row["task_accuracy"] for row in curve] == [1, 0, 0]
    assert table(cli, "run", "horizon")[0]["horizon"] == 2


def test_format_failures_are_counted_apart_from_arithmetic(cli, endpoint):
    dataset("maple stone river maple")
    server = endpoint(script(answer(5), say(""), answer(9), answer(0)))
    horizon(cli, server, "--dataset data")
    (row,) = table(cli, "run", "horizon")
    assert (row["turn_accuracy"], row["format_failures"], row["arithmetic_errors"]) == (0.5, 0.25, 0.25)
    assert all(message["content"] for message in server.requests[-1]["messages"])


def test_keys_are_grouped_and_the_horizon_is_in_steps(cli, endpoint):
    dataset("maple stone river maple stone")
    server = endpoint(erring(lambda seen: seen.turn < 3))
    horizon(cli, server, "--dataset data --keys-per-turn 2 --concurrency 1")
    asked = [message["content"] for message in server.requests[-1]["messages"][1::2]]
    assert asked == ["maple, stone", "river, maple", "stone"]
    horizon(cli, server, "--dataset data --keys-per-turn 1 --keys-per-turn 2 --keys-per-turn 5")
    rows = table(cli, "run", "horizon")
    assert [(r["keys_per_turn"], r["horizon"], r["more_than"]) for r in rows] == [
        (1, 3, None),
        (2, 5, None),
        (5, None, 5),
    ]


@pytest.mark.parametrize("full", [FULL, completion(say("<ans"), "length")], ids=["refused", "cut short"])
def test_a_full_context_is_censored_and_not_wrong(cli, endpoint, full):
    perfect = erring(lambda _: 1)
    horizon(cli, endpoint(lambda r: full if len(r["messages"]) > 6 else perfect(r)), "--samples 3 --turns 9")
    (row,) = table(cli, "run", "horizon")
    assert (row["censored"], row["horizon"], row["more_than"], row["turn_accuracy"]) == (3, None, 3, 1)
    assert {trial["status"] for trial in trials()} == {"context_overflow"}


def test_a_reply_cut_off_at_max_tokens_is_a_format_failure(cli, endpoint):
    horizon(
        cli, endpoint(lambda _: completion(say("Well"), "length")), "--samples 1 --turns 2 --max-tokens 10"
    )
    (row,) = table(cli, "run", "horizon")
    assert (row["censored"], row["format_failures"], row["horizon"]) == (0, 1, 1)


def test_an_error_is_left_out_and_tried_again(cli, endpoint):
    calls, perfect = count(), erring(lambda _: 1)
    server = endpoint(lambda r: Http(400, {"error": "odd"}) if next(calls) == 1 else perfect(r))
    line = f"horizon --model m --base-url {server.url} --out run --samples 2 --turns 3 --concurrency 1"
    assert cli(line).status == 1
    (row,) = table(cli, "run", "horizon")
    assert (row["samples"], row["errors"]) == (1, 1)
    assert cli(line).status == 0
    assert table(cli, "run", "horizon")[0]["samples"] == 2
    assert len(server.requests) == 2 + 3 + 3
    assert_refused(cli(line, "--turns", 4), "turns was 3")


@pytest.mark.parametrize(
    ("respond", "finding"),
    [
        (erring(lambda seen: 0.95 - 0.7 * seen.wrong_share), "self-conditioning"),
        (erring(lambda _: 0.7), "no self-conditioning shown"),
        (lambda request: answer(sum(Conversation(request).added)), "no self-conditioning shown"),
        (erring(lambda _: 0), "cannot tell: never right"),
    ],
    ids=["errs after errors", "errs at random", "repairs", "hopeless"],
)
def test_self_conditioning_shows_only_where_it_is(cli, endpoint, respond, finding):
    horizon(cli, endpoint(respond), "--experiment self-conditioning --samples 25 --turns 21")
    assert [row["finding"] for row in table(cli, "run", "self_conditioning_trend")] == [finding]
    first, *rows = table(cli, "run", "self_conditioning")
    assert (first["turn"], first["realised_rate"]) == (1, None)
    assert [row["realised_rate"] for row in rows] == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.06)


def test_a_window_hides_old_turns_and_shares_the_plain_trials(cli, endpoint):
    server = endpoint(erring(lambda seen: seen.turn <= 2))  # it fails once it sees two earlier turns
    horizon(cli, server, "--samples 6 --turns 4")
    horizon(cli, server, "--samples 6 --turns 4 --experiment window --window 1")
    assert len(server.requests) == 2 * 6 * 4
    assert [m["role"] for m in server.requests[-1]["messages"]] == ["system", "user", "assistant", "user"]
    whole, short = table(cli, "run", "window")
    assert (whole["window"], whole["horizon"], whole["gain"]) == (None, 3, None)
    assert (short["window"], short["more_than"], short["gain"], short["p_value"]) == (1, 4, 0.5, 1 / 32)
    assert len(table(cli, "run", "horizon")) == 1


def test_a_vote_drops_unreadable_replies_and_keeps_only_the_winner(cli, endpoint):
    asked = Counter()

    def respond(request):
        right = Conversation(request).right
        if not request["temperature"]:
            return answer(right + 1)
        asked[json.dumps(request)] += 1
        return [
            answer(0.5),
            say("?"),
            say("?"),
            say(f"So <answer>{right}</answer>"),
            answer(right),
            answer(999),
        ][asked[json.dumps(request)] - 1]

    server = endpoint(respond)
    horizon(cli, server, "--samples 1 --turns 2 --experiment vote --votes 6 --concurrency 1")
    one, six = table(cli, "run", "vote")
    assert (one["turn_accuracy"], six["turn_accuracy"], six["gain"]) == (0, 1, 1)
    assert (one["tokens_per_turn"], six["tokens_per_turn"]) == (110, 660)
    assert server.requests[-1]["messages"][2] == answer(trials()[-1]["measures"]["added"][0])


def test_working_stays_in_the_history_and_thinking_does_not(cli, endpoint):
    server = endpoint(lambda _: say("<think>hm</think>0 + 1 = 1 <answer>1</answer>"))
    horizon(cli, server, "--samples 1 --turns 2 --cot")
    assert server.requests[-1]["messages"][2]["content"] == "0 + 1 = 1 <answer>1</answer>"
    assert "step by step" in server.requests[-1]["messages"][3]["content"]
    assert table(cli, "run", "horizon")[0]["prompt"] == "cot"


def test_the_single_turn_search_doubles_then_bisects_and_resumes(cli, endpoint):
    server = endpoint(erring(lambda seen: len(seen.keys[0]) <= 11))
    horizon(cli, server, "--experiment single-turn --samples 2")
    assert [trial["measures"]["keys"] for trial in trials()][::2] == [1, 2, 4, 8, 16, 12, 10, 11]
    horizon(cli, server, "--experiment single-turn --samples 3")
    (row,) = table(cli, "run", "single_turn")
    assert (row["longest"], row["limit"], len(server.requests)) == (11, "accuracy fell", 8 * 3)


def test_a_search_says_when_accuracy_did_not_end_it(cli, endpoint):
    perfect = erring(lambda _: 1)
    server = endpoint(lambda r: FULL if len(Conversation(r).keys[0]) > 2 else perfect(r))
    dataset("maple stone river maple stone")
    horizon(cli, server, "--experiment single-turn --dataset data")
    assert cli("horizon --model reference --out run --experiment single-turn --dataset data").status == 0
    rows = table(cli, "run", "single_turn")
    assert [(row["longest"], row["limit"]) for row in rows] == [
        (2, "the context window filled"),
        (5, "held at every length tried"),
    ]


def test_the_budget_stops_a_search_that_a_larger_one_resumes(cli, endpoint):
    server = endpoint(erring(lambda seen: len(seen.keys[0]) <= 11))
    line = f"horizon --model m --base-url {server.url} --out run --experiment single-turn --samples 2"
    line += " --concurrency 1 --price 1000,0"  # ten cents a request
    assert cli(line, "--max-cost", 0.55).status == 1
    assert len(server.requests) <= 5
    assert table(cli, "run", "single_turn")[0]["limit"] == "the search is unfinished"
    assert cli(line).status == 0
    assert (table(cli, "run", "single_turn")[0]["longest"], len(server.requests)) == (11, 16)


def test_reference_never_errs_and_is_called_scripted(cli):
    result = cli("horizon --model reference --samples 2 --turns 5 --keys-per-turn 3 --cot --out run")
    assert "scripted" in result.out
    assert all(trial["correct"] for trial in trials())


def test_a_key_matches_however_its_accent_is_encoded(cli):
    dataset(dictionary={"caf\u00e9": "12"})
    Path("data/test.jsonl").write_text(json.dumps({"input": ["cafe\u0301", " caf\u00e9"]}))
    assert cli("horizon --model reference --dataset data --out run").status == 0
    assert trials()[0]["answer"] == {"total": 24}


def test_a_dataset_saved_on_windows_reads_the_same(cli):
    dataset("maple stone", "river river")
    for path in Path("data").iterdir():
        path.write_bytes(("\n" + path.read_text()).replace("\n", "\r\n").encode("utf-16"))
    assert cli("horizon --model reference --dataset data --out run").status == 0
    assert sorted(trial["answer"]["total"] for trial in trials()) == [3, 8]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("dictionary.json", '{"maple": 5, "river": 4}', ["line 2", "'stone'"]),
        ("dictionary.json", '{"maple": 5, "stone": 3, "river": 4}', ["line 2", "step 2", "'stone'"]),
        ("dictionary.json", '{"maple": 5, "maple": 6}', ["'maple'", "two values"]),
        ("dictionary.json", '{"maple": 1.5}', ["'maple'", "whole number"]),
        ("dictionary.json", '{"a, b": 1}', ["'a, b'"]),
        ("dictionary.json", "[1]", ["not an object"]),
        ("dictionary.json", "{", ["not valid JSON"]),
        ("test.jsonl", '{"input": ["maple"], "output": [6]}', ["line 1", "`output`"]),
        ("test.jsonl", '{"input": ["maple"], "values": []}', ["line 1", "`values`"]),
        ("test.jsonl", '{"keys": []}', ["line 1", "`input`"]),
        ("test.jsonl", "\n", ["no rollouts"]),
    ],
)
def test_a_bad_dataset_is_refused_before_anything_is_written(cli, name, content, words):
    dataset("maple", "river stone")
    Path("data", name).write_text(content)
    assert_refused(cli("horizon --model reference --dataset data --samples 1 --out run"), *words)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dataset nowhere", ["nowhere", "dictionary.json"]),
        ("--window 3", ["--window", "--experiment window"]),
        ("--turns 1000 --keys-per-turn 51", ["50,000"]),
        ("--experiment vote --votes 1", ["--votes"]),
        ("--experiment self-conditioning --turns 1", ["--turns"]),
        ("--experiment sop --steps 501", ["--steps", "500"]),
        ("--experiment sop --mode nope", ["nope"]),
        ("--experiment sop --mode plain", ["no informal text"]),
    ],
)
def test_bad_flags_are_refused(cli, flags, words):
    assert_refused(cli(f"horizon --model reference {flags}"), *words)


@pytest.mark.parametrize(
    "flags",
    ["--turns 6", "--turns 4 --experiment vote --votes 3", "--experiment sop --steps 5 --mode mcp"],
)
def test_a_dry_run_foretells_a_faithful_run(cli, flags):
    line = f"horizon --model reference --samples 3 --out run {flags}"
    foretold = cli(line, "--dry-run").out
    assert "--samples 2" in foretold and not Path("run").exists()
    assert cli(line).status == 0
    _, number, sent, *_ = foretold.replace(",", "").splitlines()[1].split()
    assert int(number) == len(trials())
    assert int(sent) == pytest.approx(sum(each["usage"]["input_tokens"] for each in trials()), rel=0.03)
    assert "0 trials to run" in cli(line, "--dry-run").out


def test_a_search_has_no_dry_run(cli):
    assert_refused(cli("horizon --model reference --experiment single-turn --dry-run"), "--max-cost")
