"""`sopeval audit` and `sopeval domains`, on a domain with planted defects and on the built-in ones."""

import json
from pathlib import Path
from random import Random

import pytest

from sopeval.domain.loader import builtin_domains
from tests.support.runs import BENCH, DATA, ROOT, needs_bench

SOP = """\
# Grade
### 1. Look up
You MUST call the tools.

**Tools:** `get_grade`, `get_note`, `get_luck`

**Expected Output:**
- `result` (one of: pass, fail, void; from `get_grade`; answer)

**Next:**
- If `result` is `void`, go to step 2.
- Otherwise, finish.
### 2. Report the void result
You MUST say so.
"""
TOOLS = """\
import itertools
from sopeval import Dataset, ToolError, tool

draws = itertools.count()

@tool
def get_grade(data: Dataset, id: str):
    return data.find("id", id)["grade"]

@tool
def get_note(id: str):
    if id == "t7":
        raise ToolError("down")
    return "fine"

@tool
def get_luck(id: str):
    return next(draws)

@tool
def stub(id: str, anything: int):
    return None
"""
INPUTS = ["id", "noise", "noisy_number", "code", "amount", "remark", "flag"]


@pytest.fixture
def findings(cli):
    folder = Path("grades")
    folder.mkdir()
    (folder / "grades.sop.md").write_text(SOP)
    (folder / "tools.py").write_text(TOOLS)
    (folder / "domain.toml").write_text(f'id_column = "id"\ninputs = {json.dumps(INPUTS)}\nfacts = ["grade"]')
    rng, lines = Random(0), [",".join([*INPUTS, "grade", "result"])]
    for n in range(100):
        grade = "pass" if n < 60 else "fail"
        label = "fail" if n in (3, 4) else grade
        amount = rng.uniform(0, 50) + 50 * (label == "pass")
        noise = [rng.choice("abc"), rng.random()]
        leaks = [label[0], amount, f"case {n} will {label}", "red" if n >= 82 else "plain"]
        lines.append(",".join(map(str, [f"t{min(n, 98)}", *noise, *leaks, grade, label])))
    (folder / "test_set_with_outputs.csv").write_text("\n".join(lines))
    result = cli("audit --domain grades --data . --format json")
    assert result.status == 0, result.err
    (audit,) = json.loads(result.out)
    assert (audit["tasks"], audit["ceiling"], audit["majority_baseline"]) == (100, 0.98, 0.58)
    return audit["findings"]


def test_every_planted_defect_is_found_and_nothing_else(findings):
    found = [(finding["kind"], finding["subject"]) for finding in findings]
    assert found == [
        ("unwinnable", None),
        ("duplicate_id", None),
        *(("leak", column) for column in ("code", "amount", "remark", "flag")),
        ("tool_fails", "get_note"),
        ("tool_random", "get_luck"),
        ("tool_empty", "stub"),
        ("unused_branch", "step 1"),
        ("unused_branch", "step 2"),
        ("unused_label", "result"),
    ]
    tasks = {finding["kind"]: finding["tasks"] for finding in findings}
    assert (tasks["unwinnable"], tasks["duplicate_id"], tasks["tool_fails"]) == (
        ["t3", "t4"],
        ["t98"],
        ["t7"],
    )


def test_the_text_names_the_lost_tasks(cli, findings):
    out = cli("audit --domain grades --data .").out
    assert "ceiling 98.0%, majority baseline 58.0%" in out
    assert "t3, t4" in out


def test_domains_lists_every_built_in_one_within_80_columns(cli):
    rows = {row["domain"]: row for row in json.loads(cli("domains --limit 2 --format json").out)}
    assert list(rows) == list(builtin_domains())
    assert [rows["dangerous_goods"][name] for name in ("tools", "steps", "shape")] == [4, 4, "branching"]
    assert rows["order_fulfillment"]["shape"] == "sequential"
    assert [line.split()[0] for line in cli("domains --limit 2").out.splitlines()[2:]] == list(rows)


@needs_bench
def test_the_manual_and_an_independent_count_agree_with_the_audit(cli):
    upstream = json.loads(cli("audit --tools upstream --no-floors --format json --data", DATA).out)
    repaired = json.loads(cli("domains --format json --data", DATA).out)
    manual = (ROOT / "reports" / "sop-bench.md").read_text()
    assert sum(audit["tasks"] for audit in upstream) == 2154
    for audit, row in zip(upstream, repaired, strict=True):
        facts = json.loads((BENCH / "facts" / f"{audit['domain']}.json").read_text())
        assert audit["majority_baseline"] == pytest.approx(facts["majority_baseline"], abs=1e-3)
        # Content flagging's tools are random upstream, so its figure is a mean over draws.
        slack = 0.03 if audit["domain"] == "content_flagging" else 1e-3
        assert audit["ceiling"] == pytest.approx(facts["ceiling"], abs=slack)
        rates = " | ".join(
            f"{rate:.1%}" for rate in (row["ceiling"], audit["ceiling"], audit["majority_baseline"])
        )
        assert f"(#{audit['domain']}) | {audit['tasks']} | {row['shape']} | {rates} |" in manual
    warehouse = upstream[-1]
    lost = {finding["subject"]: len(finding["tasks"]) for finding in warehouse["findings"]}
    assert (len(warehouse["unwinnable"]), lost["validateBarcode"]) == (70, 62)
