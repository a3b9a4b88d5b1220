"""A study as one file."""

import shutil
from pathlib import Path

import pytest

from sopeval.domain.loader import builtin_domains
from tests.support.endpoint import faithful
from tests.support.runs import ROOT, assert_refused, trials


def test_each_model_has_its_own_endpoint_and_settings_and_flags_override_them(cli, endpoint):
    first, second = endpoint(faithful), endpoint(faithful)
    shutil.copytree(builtin_domains()["order_fulfillment"], "studies/mine")
    study = f"""
        domains = ["mine"]
        modes = ["prompt"]
        limit = 5
        repeats = 2
        [[models]]
        name = "m"
        base_url = "{first.url}"
        api_key_env = "MY_KEY"
        top_p = 0.9
        prices = {{ input = 1, output = 2 }}
        [[models]]
        name = "m"
        alias = "m-warm"
        base_url = "{second.url}"
        temperature = 1
        extra = {{ top_k = 5 }}
    """
    Path("studies/s.toml").write_text(study.replace("\n", "\r\n"), encoding="utf-8-sig")
    line = "run --config studies/s.toml --limit 1 --max-tokens 77"
    assert cli(f"{line} --model m-warm").status == 0
    assert (len(trials("runs/s")), first.requests) == (2, [])
    assert cli(line).status == 0
    priced = [(r["model"], r["domain"], r["cost_usd"] is not None) for r in trials("runs/s")]
    assert priced == [("m-warm", "mine", False)] * 2 + [("m", "mine", True)] * 2
    names = ("model", "temperature", "top_p", "top_k", "max_tokens")
    assert [first.requests[0].get(name) for name in names] == ["m", 0, 0.9, None, 77]
    assert [second.requests[0].get(name) for name in names] == ["m", 1, None, 5, 77]
    assert first.headers[0]["Authorization"] != second.headers[0]["Authorization"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models = [", ["s.toml", "TOML"]),
        ("", ["no settings"]),
        ("repeat = 2", ["`repeat`"]),
        ("models = []", ["`models`"]),
        ("max_cost = nan", ["`max_cost`"]),
        ('models = ["reference", "reference"]', ["'reference'", "alias"]),
        ('[[models]]\nname = "m"\napi_key = "sk-oops"', ["`models.0.api_key`"]),
        ('[[models]]\nname = "m"\nextra.api_key = "sk-oops"', ["api_key_env"]),
        (
            '[[models]]\nname = "m"\nbase_url = "http://127.0.0.1:1"\napi_key_env = "sk-oops"',
            ["--api-key-env"],
        ),
        ('[[models]]\nname = "m"\nbase_url = "http://me:sk-oops@127.0.0.1:1"', ["password"]),
        ('[[models]]\nname = "m"\nextra.stream = true', ["`stream`"]),
        ('[[models]]\nname = "m"\nprices.input = 1', ["`models.0.prices.output`"]),
        ("faults = { empty = 0.6, timeout = 0.6 }", ["more than 1"]),
    ],
)
def test_a_bad_study_is_one_line_that_shows_no_key(cli, text, words):
    Path("s.toml").write_text(text)
    result = cli("run --config s.toml")
    assert_refused(result, *words)
    assert "sk-oops" not in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(("name", "flags", "count"), [("paper", "", 104), ("bridge", "--mode mcp", 13)])
def test_the_examples_are_priced_without_a_key(cli, name, flags, count):
    result = cli(
        f"run --dry-run --tasks generated --limit 1 {flags} --config", ROOT / "examples" / f"{name}.toml"
    )
    assert f"\n{count} trials to run" in result.out
    assert "unknown" not in result.out
