"""Findings on loops: what a for-each goes over, how it is left, and loops that only prose states."""

import re
from collections.abc import Iterator, Sequence

from sopeval.core.tabular import TableRow
from sopeval.core.values import normalize_name
from sopeval.domain.lint.finding import Finding, Source, Subject
from sopeval.domain.model import Domain
from sopeval.sop.conditions import as_list
from sopeval.sop.model import Step

_EACH = re.compile(r"\bfor (?:each|every)\b", re.IGNORECASE)
_AGAIN = re.compile(
    r"\b(?:repeat (?:(?:this|these|the) )?(?:steps?|call|check)|repeat\b[^.]{0,80}\b(?:until|times)"
    r"|retry|try again|(?:go back|return) to step)\b",
    re.IGNORECASE,
)
_NEGATED = re.compile(r"\b(?:not|never)\s+$", re.IGNORECASE)


def check(subject: Subject) -> Iterator[Finding]:
    if subject.sop.language == 1:
        return
    back_to = len(subject.sop.steps) + 1  # the earliest step that this one or a later one goes back to
    for step in reversed(subject.sop.steps):
        back_to = min([back_to, *(b.go_to for b in step.branches if b.go_to and b.limit is not None)])
        if not subject.sop.loops_around[step.number]:
            yield from _in_prose(subject, step, is_repeated=back_to <= step.number)
        yield from _early_exits(subject, step)
        output = subject.sop.outputs_by_name.get(normalize_name(step.loop.source)) if step.loop else None
        if step.loop and output and output.kind not in ("list", "set"):
            message = f"This loop goes over `{output.name}`, whose type is `{output.kind}`."
            fix = f"Declare it as a list: - `{output.name}` (list)"
            yield subject.error(step.loop.line, "loop-source", message, fix)


def _in_prose(subject: Subject, step: Step, is_repeated: bool) -> Iterator[Finding]:
    planned = subject.domain.rules.tool_calls if subject.domain else {}  # rules.py may plan a call for each
    has_single_calls = any(name not in planned for name in step.required_tools)
    for item in step.prose:
        if has_single_calls and _EACH.search(item.text):
            fix = "State it, as in: **For each:** `node` in `nodes`"
        elif (
            not is_repeated
            and (m := _AGAIN.search(item.text))
            and not _NEGATED.search(item.text[: m.start()])
        ):
            fix = "Under **Next:**, write: - If `health` is `red`, repeat this step, at most `3` times."
        else:
            continue
        message = f"Step {step.number} loops only in prose, so an agent that does it once gets full marks."
        yield subject.warning(item.number, "unmarked-loop", message, fix)


def _early_exits(subject: Subject, step: Step) -> Iterator[Finding]:
    for loop in subject.sop.loops_around[step.number][-1:]:
        for branch in (b for b in step.branches if b.go_to == loop.last + 1 and not b.leaves_loop):
            message = (
                f"Going to step {branch.go_to} leaves the loop, with the rest of `{loop.source}` undone."
            )
            fix = f"Write either: go to the next item; or: leave the loop and go to step {branch.go_to}."
            yield subject.warning(branch.line, "loop-exit", message, fix)


def check_inputs(domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    """Report the tasks in which an input that a loop goes over is no list."""
    sources = {normalize_name(loop.source) for loop in domain.sop.loops} - domain.sop.outputs_by_name.keys()
    for name in (name for name in domain.config.inputs if normalize_name(name) in sources):
        if lines := [row.line for row in rows if row.cells[name] and as_list(row.cells[name]) is None]:
            message = f"A loop goes over `{name}`, which is no list in {len(lines)} of {len(rows)} tasks."
            table = Source(domain.task_file or domain.folder, "")
            yield table.error(
                lines[0], "loop-source", message, 'Write it as a JSON list, such as ["a", "b"].'
            )
