import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sopeval.core.errors import UsageError
from sopeval.sop.engine import possible_exits
from sopeval.sop.parser import parse_sop, read_sop

SOP = """\
---
{name: loan_review, version: 3, owner: credit}
---
# Loan review
## Overview
Decide on a loan.
## Steps
### 1. Get the score
**Constraints:**
- You MUST look it up.

**Tools:** `get_score`, `get_history` (optional)

**Expected Output:**
- `score` (number; from `get_score`): the credit score
- `kind` (one of: new, known; from `get_score.customer.kind`)
- A note in your own words

**Next:**
- If `score` is below `500` and `kind` is not `known`, finish with
  `decision` = `turn down`.
- If `score` is at least 700, go to step 3.
### 2. Ask for references
```
### 9. Not a step
```
### 3. Decide
**Expected Output:**
- `decision` (one of: grant, turn down; answer): the outcome
"""


def parse(text):
    return parse_sop(text, Path("loan.sop.md"))


def test_every_block_is_read():
    sop = parse(SOP)
    first = sop.steps[0]
    assert (sop.name, sop.version, len(sop.steps)) == ("loan_review", 3, 3)
    assert [(tool.name, tool.optional) for tool in first.tools] == [
        ("get_score", False),
        ("get_history", True),
    ]
    result = {"Score": 610, "kind": "other", "customer": {"kind": "new"}}
    assert [output.find_in(result) for output in first.outputs] == [610, "new"]
    assert sop.answer_fields["decision"].labels == ("grant", "turn down")
    assert "owner" not in sop.text


@pytest.mark.parametrize(
    ("known", "taken"),
    [
        ({"score": 499, "kind": "new"}, (None, (("decision", "turn down"),))),
        ({"score": 499, "kind": "Known"}, None),
        ({"score": 500, "kind": "new"}, None),
        ({"score": "700", "kind": "new"}, (3, ())),
        ({"score": None, "kind": "new"}, None),
    ],
)
def test_the_first_matching_next_line_wins(known, taken):
    (branch,) = possible_exits(parse(SOP).steps[0], known)
    assert (branch and (branch.go_to, branch.finish_with)) == taken


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_windows_file_with_old_headings_reads_like_a_clean_one(encoding):
    text = SOP.replace("a loan", "a café's loan")
    old = text.replace("### 1.", "### Step 1:").replace("### 3.", "### Step 3:").replace("\n", "\r\n")
    Path("loan.sop.md").write_bytes(old.encode(encoding))
    assert read_sop(Path("loan.sop.md")) == parse(text)


def test_a_file_without_front_matter_is_named_after_itself():
    assert parse(SOP[SOP.index("# Loan") :]).name == "loan"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("go to step 3", "go to step 1", "line 22: step 1 of 3 cannot go to step 1"),
        ("go to step 3", "go to step 4", "line 22: step 1 of 3 cannot go to step 4"),
        ("is at least 700", "exceeds 700", "line 22: cannot read this Next line"),
        ("is at least 700", "is at least `high`", "line 22: `is at least` needs a number"),
        ("`decision` = ", "`verdict` = ", "line 20: `verdict` is not an answer field"),
        ("number; from", "numeric; from", "line 15: 'numeric' is no type"),
        ("; answer)", "; anwser)", "line 29: cannot read 'anwser'"),
        ("### 2.", "### 5.", "line 23: step 2 is numbered 5"),
        ("{name", "{[name", "line 2: the front matter is not valid YAML"),
        ("### ", "", "no steps found"),
        ("step\n```", "step", "line 24: this code fence or comment is never closed"),
        ("### 2.", "<!--\n### 2.", "line 23: this code fence or comment is never closed"),
        ("## Steps", "<<<<<<< HEAD", "line 7: a merge-conflict marker"),
    ],
)
def test_a_fault_is_named_with_its_line(old, new, message):
    Path("loan.sop.md").write_text(SOP.replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_sop(Path("loan.sop.md"))


@given(st.lists(st.sampled_from(SOP.splitlines()) | st.text(max_size=12), max_size=40))
def test_any_text_is_refused_or_parses_to_what_it_renders(lines):
    try:
        sop = parse("\n".join(lines))
    except UsageError:
        return
    assert [step.number for step in sop.steps] == list(range(1, len(sop.steps) + 1))
    assert [step.text for step in parse(f"---\n---\n{sop.text}").steps] == [step.text for step in sop.steps]


@pytest.mark.parametrize("heading", ["## Step {}: {}", "**Step {}: {}**", "**Step {}:** {}", "STEP {} - {}"])
def test_steps_may_be_headed_as_people_write_them_elsewhere(heading):
    text = re.sub(r"### ([123])\. (.*)", lambda match: heading.format(*match.groups()), SOP)
    assert parse_sop(text, Path("a")) == parse_sop(SOP, Path("a"))


def test_a_first_step_that_is_headed_unlike_the_rest_is_not_taken_for_preamble():
    assert parse(SOP.replace("### 1.", "## Step 1:")) == parse(SOP)


def test_a_comment_holds_no_markup_but_a_tag_or_an_indent_hides_nothing():
    added = "<!--\n### 7. Old\n\n**Tools:** `old`\n-->\n<example>\n    **Tools:** `new`\n"
    sop = parse(SOP.replace("references\n", f"references\n{added}"))
    assert [step.required_tools for step in sop.steps] == [["get_score"], ["new"], []]
    assert added in sop.text
