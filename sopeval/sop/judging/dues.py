"""A call that a path requires or allows, and the tests of a real call against it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sopeval.core.records import ToolCall
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name, short, values_equal
from sopeval.sop.adherence import can_be_reworded, wrong_arguments
from sopeval.sop.conditions import UNKNOWN, Values, ordinal
from sopeval.sop.judging.arguments import holds_id, id_noun, id_text, is_same_id
from sopeval.sop.judging.history import Entry
from sopeval.sop.model import Step, ToolUse


@dataclass(frozen=True, slots=True, eq=False)
class Due:
    """One call at one visit to a step."""

    visit: int
    step: Step | None
    """None where only the task's tools are known, and not its steps."""
    use: ToolUse
    facts: Values = field(default_factory=dict)
    """The values that are known there, which its arguments are not to contradict."""
    items: Mapping[str, Json] = field(default_factory=dict)
    expected: ToolCall | None = None
    """The faithful executor's call, where there is ground truth."""

    @property
    def line(self) -> str:
        """The line that stands for a rule."""
        return step_line(self.step, self.use)

    @property
    def described(self) -> str:
        """Words such as "`drain` for host a"."""
        items = ", ".join(f"{name} {short(value)}" for name, value in self.items.items())
        return f"`{'` or `'.join(self.use.names)}`" + (f" for {items}" if items else "")


def step_line(step: Step | None, use: ToolUse) -> str:
    tools = f"`{'` or `'.join(use.names)}`"
    return f"Step {step.number} ({step.title}): call {tools}." if step else f"Call {tools}."


def off_path(tool: str) -> str:
    """Return the line that stands for a rule where a writing call is off the task's path."""
    return f"Call `{tool}` only where the task's path has it."


class Conflict(NamedTuple):
    """An argument that is not the one that was due."""

    name: str
    given: Json
    due: Json
    is_id: bool
    """False where the argument may only share its name with a fact."""

    @property
    def words(self) -> str:
        given = f"no {self.name}" if self.given is UNKNOWN else f"{self.name} {short(self.given)}"
        return f"was called with {given}, where {short(self.due)} was due"


def against_expected(call: ToolCall, due: Due, ids: Collection[str], *, is_exact: bool) -> Conflict | None:
    """Return how a call differs from the faithful executor's. `is_exact` compares its ids as text."""
    expected = due.expected
    assert expected is not None
    if call.name != expected.name:  # an alternative, which may take other arguments
        shared = {name: value for name, value in expected.arguments.items() if name in call.arguments}
        expected = ToolCall(name=call.name, arguments=shared)
    wrong = wrong_arguments(call, expected)
    for name, value in expected.arguments.items() if is_exact and not wrong else ():
        is_id = id_noun(name) or normalize_name(name) in ids or name in due.items
        if is_id and isinstance(value, str) and value and not is_same_id(call.arguments.get(name), value):
            wrong.append(name)
    conflicts = (Conflict(n, call.arguments.get(n, UNKNOWN), expected.arguments[n], True) for n in wrong)
    return next(conflicts, None)


def against_facts(
    entry: Entry, due: Due, ids: Mapping[str, Json], *, writes: bool, is_exact: bool
) -> Conflict | None:
    """Return the worst way in which a call's arguments contradict the facts of the same names.

    `ids` has the run's own ids, by name.
    """
    items = {normalize_name(name): value for name, value in due.items.items()}
    found = None
    for name, value in entry.arguments.items():
        item = items.get(name, items.get(id_noun(name) or ""))
        fact = item if name in items else due.facts.get(name, ids.get(name, item))
        if fact is UNKNOWN or value is None or can_be_reworded(fact) or is_same_id(value, fact):
            continue
        is_id = item is not None or name in ids or bool(id_noun(name))
        is_near = value is not UNKNOWN and values_equal(value, fact)
        if (is_near and not (is_id and is_exact)) or (item is None and _is_named(value, entry, due)):
            continue
        is_id = is_id or (writes and _looks_like_id(fact))
        conflict = Conflict(name, "several values" if value is UNKNOWN else value, fact, is_id)
        if is_id:
            return conflict
        found = found or conflict
    return found


def _looks_like_id(value: Json) -> bool:
    """True for one word with a digit or an `@`, such as `web-1`, that is no number or date."""
    is_word = isinstance(value, str) and " " not in value and ordinal(value) is None
    return is_word and any(each.isdigit() or each == "@" for each in value)


def _is_named(value: Json, entry: Entry, due: Due) -> bool:
    """True if the step says to pass this value: it quotes it, or names another fact that is or lists it."""
    if due.step is None or f"`{id_text(value)}`" in due.step.body:
        return due.step is not None
    words = f"_{normalize_name(' '.join(line.text for line in due.step.prose))}_"
    named = (fact for name, fact in due.facts.items() if name not in entry.arguments and f"_{name}_" in words)
    return any((holds_id if due.use.repeatable else is_same_id)(fact, value) for fact in named)


def is_blameless(call: ToolCall, spec: ToolSpec | None, facts: Values) -> bool:
    """True if a call failed through no fault of the agent's."""
    given = call.arguments
    if spec is None or not set(spec.required) <= set(given) <= set(spec.arguments or given):
        return False
    # A tool may turn down the task's own data. The agent then has nothing better to pass.
    return not call.bad_call or all(
        (key := normalize_name(name)) in facts and values_equal(value, facts[key])
        for name, value in given.items()
    )
