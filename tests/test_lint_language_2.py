"""Lint on language 2: no finding on a sound SOP, and the findings on its new forms."""

from pathlib import Path

import pytest

from sopeval.domain.lint.check import lint_path, lint_text
from tests.support.procedures import RETAIL, RUNBOOK, write

PARAMETERS = "## Parameters\n- **caller_id**\n- **today**\n- **nodes**\n- **coupon**\n\n"
LOOK = """\
### 1. Look
**Tools:** `get_order`

**Expected Output:**
- `owner_id` (text; from `get_order`)
- `tier` (one of: gold, silver, none; from `get_order`)
- `amount` (number; from `get_order`)
- `due` (text; from `get_order`)
- `tags` (set; from `get_order`)
- `decision` (text; answer)

**Next:**
"""


def found(body):
    text = f"---\nlanguage: 2\n---\n{PARAMETERS}{body}"
    return [(finding.severity, finding.rule) for finding in lint_text(text, Path("a.sop.md"))]


def lines(*tests):
    return LOOK + "".join(f"- If {test}, finish with `decision` = `d{i}`.\n" for i, test in enumerate(tests))


@pytest.mark.parametrize("files", [RUNBOOK, RETAIL])
def test_sound_domains_are_clean(files):
    assert lint_path(write(files)) == []


@pytest.mark.parametrize(
    "body",
    [
        lines("`owner_id` is not `caller_id`", "`owner_id` is `caller_id`"),
        lines(
            "`tier` is one of `gold`, `silver` or (`amount` is below `50` and `coupon` is missing)",
            "`tier` is `none`",
        ),
        lines("`due` is before `2026-01-01`", "`due` is `2026-01-01`", "`due` is after `2026-01-01`"),
        lines("`due` is below `09:00`", "`due` is at least `09:00`"),
        lines("`due` is below `today`", "`due` is `today`", "`due` is above `today`"),
        lines("`tier` is `caller_id`", "`tier` is not `caller_id`"),
        lines(
            "`tags` contains `a` and `tags` contains `b`",
            "`tags` contains `a`",
            "`tags` does not contain `a`",
        ),
        lines("`tier` is missing", "`tier` is not missing"),
        lines("`tags` is missing", "`tags` is empty", "`tags` is not empty"),
        lines("`get_order` failed", "`get_order` succeeded"),
        LOOK
        + "- If `get_order` failed, repeat this step, at most `3` times.\n- Finish with `decision` = `a`.",
        LOOK + "- Repeat this step, at most `3` times.\n- Finish with `decision` = `a`.",
        "### 1. Each\n**For each:** `node` in `nodes`\n\n**Tools:** `a` or `b`\n\n"
        "**Next:**\n- If `node` is `caller_id`, go to the next item.",
        "### 1. Ask\n**Tools:** `a`\n\n**Next:**\n- If `health` is `red`, finish.\n\n"
        "### 2. Wait\n**Tools:** `b`\n\n**Expected Output:**\n- `health` (one of: red, green; from `b`)\n\n"
        "**Next:**\n- If `health` is `red`, go back to step 1, at most `2` times.",
        "## Rules\n- Never call `delete_account`.\n- Call `refund` only if `get_order.status` is `paid`.",
    ],
)
def test_a_sound_sop_is_clean(body):
    assert found(body) == []


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (lines("`tier` is one of `gold`, `silvr`", "`tier` is not missing"), "unknown-label"),
        (lines("`tier` is `gold` or `amount` is above `5`", "`amount` is above `9`"), "branch-overlap"),
        (lines("`due` is below `2026-01-01` and `due` is above `2026-02-01`"), "branch-overlap"),
        (lines("`due` is below `today` and `due` is above `today`"), "branch-overlap"),
        (
            lines("`get_order` failed") + "- If `get_order` failed, repeat this step, at most `2` times.",
            "branch-overlap",
        ),
        (
            "### 1. Each\n**For each:** `node` in `nodes`\n\n**Tools:** `a`\n\n"
            "### 2. After\n**Next:**\n- If `node` is `a`, finish.",
            "undefined-value",
        ),
    ],
)
def test_the_old_errors_are_found_in_the_new_forms(body, rule):
    assert ("error", rule) in found(body)
