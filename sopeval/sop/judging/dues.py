"""A call that a path requires or allows, and the tests of a real call against it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sopeval.core.records import ToolCall
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name, short, values_equal
from sopeval.sop.adherence import can_be_reworded, wrong_arguments
from sopeval.sop.conditions import UNKNOWN, Values, as_list
from sopeval.sop.judging.arguments import (
    holds_id,
    id_noun,
    id_text,
    is_same_id,
    kind_of,
    looks_like_id,
    tool_noun,
)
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
    planned: Collection[str] = ()
    """The facts that a domain's rules gave, which the agent is not to be told."""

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
    source: Literal["fact", "item", "plan", "earlier call", "guess"] = "fact"
    """Where the due value comes from. A `guess` is a fact whose name is only like the argument's."""

    @property
    def words(self) -> str:
        given = f"no {self.name}" if self.given is UNKNOWN else f"{self.name} {short(self.given)}"
        due = {
            "plan": "which is not one that the step asks for",
            "earlier call": f"though the calls so far were about {short(self.due)}",
        }
        return f"was called with {given}, {due.get(self.source, f'where {short(self.due)} was due')}"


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
    entry: Entry,
    due: Due,
    inputs: Collection[str],
    id_name: str | None,
    earlier: Values,
    *,
    writes: bool,
    is_exact: bool,
) -> Conflict | None:
    """Return the worst way in which a call's arguments contradict what is known.

    Args:
        inputs: The names of the facts that are the run's inputs.
        id_name: The one that identifies the task.
        earlier: The ids that earlier calls used, by name.
    """
    found = _other_item(entry, due)
    for name, value, fact, source in () if found else _claims(entry, due, earlier):
        values = value if isinstance(value, list) and value else [value]
        if can_be_reworded(fact) or all(is_same_id(each, fact) for each in values):
            continue
        # An output such as `priority` is one that a write may well change.
        is_own = name in earlier or (
            name in inputs and (looks_like_id(fact) or kind_of(name) == tool_noun(entry.call.name) != "")
        )
        is_id = (
            source != "fact" or bool(id_noun(_written(name, entry))) or (writes and is_own) or name == id_name
        )
        if source == "plan" and not id_noun(name):
            is_id = looks_like_id(fact)
        is_near = value is not UNKNOWN and values_equal(value, fact)
        if (is_near and not (is_id and is_exact)) or (
            value is None and not (is_id and writes and source == "fact")
        ):
            continue
        if source != "item" and value is not None and _is_named(value, entry, due):
            continue
        if source in ("earlier call", "guess") and holds_id(list(due.facts.values()), value):
            continue
        conflict = Conflict(
            _written(name, entry), "several values" if value is UNKNOWN else value, fact, is_id, source
        )
        if is_id:
            return conflict
        found = found or conflict
    return found


def _claims(entry: Entry, due: Due, earlier: Values) -> Iterator[tuple[str, Json, Json, Json]]:
    """Yield each argument with the fact that it should be, and that fact's `Conflict.source`."""
    items = {normalize_name(name): value for name, value in due.items.items()}
    for name, value in entry.arguments.items():
        if name in items or name in due.facts:
            fact = items.get(name, due.facts.get(name))
            if fact is not UNKNOWN:
                yield (
                    name,
                    value,
                    fact,
                    "item" if name in items else "plan" if name in due.planned else "fact",
                )
        elif name in earlier:
            yield name, value, earlier[name], "earlier call"
        elif name in map(normalize_name, entry.call.arguments):
            written = _written(name, entry)
            kind = kind_of(written) or (tool_noun(entry.call.name) if name == "id" else "")
            ids = [each for each in due.facts if id_noun(each) and due.facts[each] not in (UNKNOWN, None)]
            if item := next((each for each in items if kind and kind_of(each) == kind), None):
                yield name, value, items[item], "guess"
            elif own := next((each for each in ids if kind_of(each) == kind), None):
                yield own, value, due.facts[own], "fact"
            elif name == "id" and ids and not kind:
                yield name, value, due.facts[ids[0]], "guess"


def _written(name: str, entry: Entry) -> str:
    return next((own for own in entry.call.arguments if normalize_name(own) == name), name)


def item_ids(item: Json) -> set[str | None]:
    """Return the texts by which a call may name a loop's item."""
    if not isinstance(item, dict):
        return {id_text(item)}
    return {id_text(value) for name, value in item.items() if id_noun(name) is not None or name == "name"}


def names_item(entry: Entry, item: Json) -> bool:
    return any(holds_id(entry.call.arguments, each) for each in item_ids(item))


def _other_item(entry: Entry, due: Due) -> Conflict | None:
    """Return an argument, of any name, that is another item of a loop's list than the due's."""
    unnamed = (
        item for name, item in due.items.items() if isinstance(item, dict) or name not in entry.arguments
    )
    for item in (item for item in unnamed if not names_item(entry, item)):
        lists = (each for each in map(as_list, due.facts.values()) if each and item in each)
        others = {text for each in lists for other in each for text in item_ids(other) if text}
        fields = {*item} if isinstance(item, dict) else set()
        for name, value in entry.arguments.items():
            is_id = id_noun(name) is not None
            if (id_text(value) in others and (is_id or isinstance(value, str))) or (is_id and name in fields):
                return Conflict(
                    _written(name, entry), value, item.get(name, item) if fields else item, True, "item"
                )
    return None


def _is_named(value: Json, entry: Entry, due: Due) -> bool:
    """True if the step says to pass this value: it spells it, or names another fact that is or lists it."""
    if due.step is None:
        return False
    text = re.escape(id_text(value) or "`")
    if re.search(rf"(?<![\w-]){text}(?![\w-])" if looks_like_id(value) else f"`{text}`", due.step.body):
        return True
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
