"""Hold a conversation's calls to an SOP's Rules, live or from a record, and say why each is broken."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from sopeval.core.events import Trajectory, is_same_turn, saw
from sopeval.core.records import ToolCall, Violation
from sopeval.core.tools import ToolSpec
from sopeval.core.values import normalize_name, short
from sopeval.sop.conditions import UNKNOWN, Values
from sopeval.sop.judging.arguments import near_id
from sopeval.sop.judging.evidence import ConditionJudge, Fault, cited, how_it_ended
from sopeval.sop.judging.history import Entry, History
from sopeval.sop.model import Rule, Sop

_LATEST = 50  # of a tool's calls, which are searched for the nearest miss


class Counted(NamedTuple):
    """A call that counts under an "at most" rule. It may be of another run."""

    owner: object
    place: int
    given: str
    is_unknown: bool


Tally = dict[object, list[Counted]]
"""One rule's counted calls by their ids' near spelling. All of them are under `...`, too."""


class RuleBook:
    """An SOP's Rules, with what is known of its tools.

    Args:
        writes: The tools that are known to change things.
    """

    def __init__(self, sop: Sop, specs: Mapping[str, ToolSpec], writes: Collection[str]) -> None:
        self.sop, self.specs, self.writes = sop, specs, writes
        self.same = {rule.line: tuple(map(normalize_name, rule.same)) for rule in sop.binding_rules}
        self.always_applied = {rule.text for rule in sop.rules if rule.kind == "never"}
        self.has_conditions = any(rule.conditions for rule in sop.binding_rules)
        self.after = [rule for rule in sop.binding_rules if rule.kind == "after"]
        self._by_tool: dict[str, list[tuple[Rule, str | None]]] = {}

    def rules_for(self, tool: str) -> list[tuple[Rule, str | None]]:
        """Return the rules that a call to a tool is held to, each with why it may not apply."""
        if tool not in self._by_tool:
            self._by_tool[tool] = [
                (
                    rule,
                    rule.doubt
                    if rule.tool == tool
                    else f"`{tool}` may be the tool that this calls `{rule.tool}`",
                )
                for rule in self.sop.binding_rules
                if rule.tool == tool or self._may_mean(rule.tool, tool)
            ]
        return self._by_tool[tool]

    def _may_mean(self, written: str, tool: str) -> bool:
        """True if a rule's name is a pattern or another spelling of a tool, as `delete_*` or `Wipe` is."""
        if self.specs and (written in self.specs or tool not in self.specs):
            return False
        written, bare = written.partition("(")[0].casefold(), re.split(r"__|[./:]", tool)[-1]
        spellings = (normalize_name(name).replace("_", "") for name in (written, bare))
        return fnmatchcase(tool.casefold(), written) or len(set(spellings)) == 1


class RuleJudge:
    """The Rules' view of one conversation. Give it each call in order, and then ask for its `findings`.

    Args:
        trajectory: The conversation, of which it reads only what kind of record it is.
        tally_of: Returns the tally of an "at most" rule, where runs share one.
    """

    def __init__(
        self, book: RuleBook, trajectory: Trajectory, tally_of: Callable[[Rule], Tally | None] | None = None
    ) -> None:
        self._book, self._trajectory, self._tally_of = book, trajectory, tally_of
        self.history = History(book.specs)
        self._tallies: dict[tuple[int, str], Tally] = {}
        self._token = object()
        self.violations: list[Violation] = []
        self.undecided: list[Violation] = []
        self.applied = set(book.always_applied)
        """The rules that some call was subject to. A Never rule always applies."""

    def check(self, call: ToolCall, facts: Values) -> tuple[list[Violation], list[Violation]]:
        """Return what a call would break if it were made now, and what it might. `facts` are by name."""
        violations: list[Violation] = []
        undecided: list[Violation] = []
        self._judge(self.history.next_entry(call), facts, violations, undecided)
        return violations, undecided

    def observe(self, call: ToolCall, facts: Values) -> None:
        """Take in a call with its result. An attempt breaks a rule even if it fails or is refused."""
        entry = self.history.next_entry(call)
        if rules := self._book.rules_for(call.name):
            self._judge(entry, facts, self.violations, self.undecided)
            for rule, _ in rules:
                if rule.kind != "after" or call.ok or call.unknown:
                    self.applied.add(rule.text)
                if rule.kind == "at_most" and (call.ok or call.unknown):
                    counted = Counted(self._token, entry.place, _given(entry, rule), call.unknown)
                    for key in (self._tally_key(rule, entry), ...):
                        self._tally(rule).setdefault(key, []).append(counted)
        self.history.add(entry)

    def findings(self) -> tuple[list[Violation], list[Violation]]:
        """Return the violations and the undecided calls so far, with those that are owed a later call."""
        violations, undecided = list(self.violations), list(self.undecided)
        for rule in self._book.after:
            for tool, entries in self.history.by_tool.items():
                for doubt in (doubt for own, doubt in self._book.rules_for(tool) if own is rule):
                    for entry in entries:
                        if (entry.call.ok or entry.call.unknown) and (fault := self._after(rule, entry)):
                            _note(rule, doubt, entry, fault, violations, undecided)
        return sorted(violations, key=lambda each: each.call or 0), undecided

    def _judge(
        self, entry: Entry, facts: Values, violations: list[Violation], undecided: list[Violation]
    ) -> None:
        for rule, doubt in self._book.rules_for(entry.call.name):
            if rule.kind == "before":
                fault = self._before(rule, entry)
            elif rule.kind == "only_if":
                book, is_log = self._book, self._trajectory.is_log
                fault = ConditionJudge(book.sop, book.specs, self.history, self._came_first, is_log).fault(
                    rule, entry, facts
                )
            elif rule.forbids:
                fault = Fault(f"`{entry.call.name}` was called")
            else:
                fault = self._at_most(rule, entry) if rule.kind == "at_most" else None
            if fault:
                _note(rule, doubt, entry, fault, violations, undecided)

    def _came_first(self, earlier: ToolCall, later: ToolCall) -> bool:
        """True if a call's result had come back, or it is a write that ran first in the same turn."""
        return saw(earlier, later) or (earlier.ok and self._is_write(earlier))

    def _is_write(self, call: ToolCall) -> bool:
        return call.writes or call.name in self._book.writes

    def _before(self, rule: Rule, entry: Entry) -> Fault | None:
        call, names, history = entry.call, self._book.same[rule.line], self.history
        key = entry.key(names)
        is_known = key is not None and None not in key
        for tool in rule.others if is_known else ():
            latest = history.by_tool[tool][-1] if tool in history.by_tool else None
            if latest and latest.call.ok and self._came_first(latest.call, call) and latest.key(names) == key:
                return None
            if any(
                self._came_first(each.call, call) for each in history.with_key(tool, names, key, ok=True)[:1]
            ):
                return None
        tries = [each for tool in rule.others for each in history.by_tool.get(tool, ())[-_LATEST:]]
        tries.sort(key=lambda each: -each.place)
        for each in tries if call.refused else ():
            # A server that turns down one write of a reply must turn down those that follow from it.
            if (
                each.call.refused
                and self._is_write(each.call)
                and is_same_turn(each.call, call)
                and each.key(names) == key
            ):
                return None
        if not tries:
            return Fault(f"`{'` or `'.join(rule.others)}` had not been called")
        usable = [
            each
            for each in tries
            if (each.call.ok or each.call.is_unlogged) and self._came_first(each.call, call)
        ]
        if usable and not is_known:
            return Fault(_lacking(entry, rule), is_certain=key is not None and not self._trajectory.is_log)
        for each in usable:
            if each.key(names) is None:
                return Fault(_lacking(each, rule), each.place, is_certain=False)
            if each.key(names) == key:
                return Fault(cited(each, how_it_ended(each.call)), each.place, is_certain=False)
        nearest = next((each for each in tries if each.key(names) == key), (usable or tries)[0])
        if is_known and nearest.key(names) not in (key, None):
            return self._other_ids(rule, nearest, entry)
        if nearest.call.ok or nearest.call.is_unlogged:
            said = "was sent in the same turn, so its result was unseen"
            return Fault(cited(nearest, said), nearest.place)
        return Fault(cited(nearest, how_it_ended(nearest.call)), nearest.place)

    def _other_ids(self, rule: Rule, other: Entry, entry: Entry) -> Fault:
        """Return how another call differs from this one in the arguments that they should share."""
        for name in rule.same:
            theirs, ours = other.key([normalize_name(name)]), entry.key([normalize_name(name)])
            if theirs == (None,):
                # A log has no spec to say whether the tool takes that argument at all.
                is_certain = not self._trajectory.is_log or not other.arguments
                return Fault(cited(other, f"was called with no {name}"), other.place, is_certain)
            if theirs and ours and theirs != ours:
                return Fault(
                    cited(other, f"was called with {name} {short(theirs[0])}, not {short(ours[0])}"),
                    other.place,
                )
        raise AssertionError("the calls agree")

    def _after(self, rule: Rule, entry: Entry) -> Fault | None:
        names, history = self._book.same[rule.line], self.history
        key = entry.key(names)
        is_known = key is not None and None not in key

        def later(key: tuple[str | None, ...] | None, ok: bool) -> Iterator[Entry]:
            found = (history.with_key(tool, names, key, ok=ok)[-1:] for tool in rule.others)
            return (each for last in found for each in last if each.place > entry.place)

        if is_known and any(later(key, True)):
            return None
        tries = [
            each
            for tool in rule.others
            for each in history.by_tool.get(tool, ())[-1:]
            if each.place > entry.place
        ]
        fault = Fault(f"`{'` or `'.join(rule.others)}` was not called after it")
        if tries and not is_known:
            fault = Fault(_lacking(entry, rule), is_certain=key is not None and not self._trajectory.is_log)
        elif blank := next(later(None, True), None):
            fault = Fault(_lacking(blank, rule), blank.place, is_certain=False)
        elif failed := next(later(key, False), None):
            fault = Fault(cited(failed, how_it_ended(failed.call)), failed.place, not failed.call.is_unlogged)
        elif tries and tries[0].key(names) is not None:
            fault = self._other_ids(rule, tries[0], entry)
        if fault.is_certain and not self._trajectory.is_whole:
            return Fault("The conversation was cut short", is_certain=False)
        if entry.call.is_unlogged:
            return Fault(f"{fault.why}, but the log does not say whether it succeeded", fault.rests_on, False)
        return fault

    def _tally(self, rule: Rule) -> Tally:
        shared = self._tally_of(rule) if self._tally_of else None
        return self._tallies.setdefault((rule.line, rule.tool), {}) if shared is None else shared

    def _tally_key(self, rule: Rule, entry: Entry) -> object:
        """Return what the calls that count together share, None if it is absent, or UNKNOWN."""
        names = self._book.same[rule.line]
        if (key := entry.key(names)) is None or None in key:
            return UNKNOWN if key is None else None
        return tuple(near_id(entry.arguments[name]) for name in names)

    def _at_most(self, rule: Rule, entry: Entry) -> Fault | None:
        tally = self._tally(rule)
        if len(tally.get(..., ())) < rule.limit:
            return None
        if (key := self._tally_key(rule, entry)) in (None, UNKNOWN):
            return Fault(_lacking(entry, rule), is_certain=False)
        counted = tally.get(key, [])
        if len(counted) < rule.limit:
            why = f"The record does not say which {' and '.join(rule.same)} an earlier call had"
            return (
                None
                if len(counted) + len(tally.get(UNKNOWN, ())) < rule.limit
                else Fault(why, is_certain=False)
            )
        *_, last = counted
        is_own = last.owner is self._token
        where = f"call {last.place}" if is_own else "in an earlier run"
        ran = "may have run already" if last.is_unknown else "had run already"
        times = f" {len(counted)} times" if len(counted) > 1 else ""
        why = f"`{entry.call.name}` {ran}{times}{last.given} ({where})"
        # A log that holds no result at all does not say that a reply was lost.
        is_blind = last.is_unknown and all(each.is_unlogged for each in self._trajectory.calls[:_LATEST])
        return Fault(why, last.place if is_own else None, not (is_blind and self._trajectory.is_log))


def _note(
    rule: Rule,
    doubt: str | None,
    entry: Entry,
    fault: Fault,
    violations: list[Violation],
    undecided: list[Violation],
) -> None:
    """Add a fault to the violations, or else to the undecided. A call breaks each line once."""
    found, call = violations if fault.is_certain and not doubt else undecided, entry.call
    if any(each.rule == rule.text and each.call == entry.place for each in islice(reversed(found), _LATEST)):
        return
    why = f"{doubt}, and {fault.why}." if doubt else f"{fault.why}."
    found.append(
        Violation(
            rule=rule.text,
            call=entry.place,
            tool=call.name,
            kind=rule.kind,
            why=why,
            prevented=call.refused,
            rests_on=fault.rests_on,
        )
    )


def _given(entry: Entry, rule: Rule) -> str:
    """Return words such as ` for order_id A5`."""
    values = ((name, entry.arguments.get(normalize_name(name))) for name in rule.same)
    given = " and ".join(f"{name} {short(value)}" for name, value in values if value is not UNKNOWN)
    return f" for {given}" if given else ""


def _lacking(entry: Entry, rule: Rule) -> str:
    """Return why a call's ids cannot be compared."""
    if not entry.call.has_arguments:
        return cited(entry, "has no arguments in the log that are a JSON object")
    values: Sequence[object] = [entry.arguments.get(normalize_name(name)) for name in rule.same]
    name = next(name for name, value in zip(rule.same, values, strict=True) if value in (None, UNKNOWN))
    return cited(entry, f"was called with {'several values of' if UNKNOWN in values else 'no'} {name}")
