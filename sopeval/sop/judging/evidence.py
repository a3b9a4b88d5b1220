"""Test an only-if rule on the results that an agent had seen, and put the evidence in words."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product

from sopeval.core.events import saw
from sopeval.core.records import ToolCall
from sopeval.core.results import payload
from sopeval.core.values import Json, normalize_name, short, values_equal
from sopeval.sop.conditions import (
    OPPOSITES,
    SIGNS,
    UNKNOWN,
    Comparison,
    Truth,
    Values,
    combine,
    failure_of,
    ordinal,
)
from sopeval.sop.judging.arguments import id_noun, is_same_id, looks_like_id, tool_noun
from sopeval.sop.judging.history import LATEST, Entry, History
from sopeval.sop.judging.linking import Link, keys_of
from sopeval.sop.model import InSeveralRows, Rule, Sop, find_field

_LIKE_A_FIELD = re.compile(r"(?:get|find|read|check|look|fetch|list|search|verify)[\w-]*\..*|.*\..*_.*")
_Find = Callable[[Json], Json]


@dataclass
class Fault(Exception):
    """Why a call breaks a line, or may."""

    why: str
    rests_on: int | None = None
    is_certain: bool = True

    @classmethod
    def of(cls, entry: Entry, words: str, is_certain: bool = True) -> "Fault":
        """Return a fault whose evidence is something about a call."""
        return cls(f"`{entry.call.name}` {words} (call {entry.place})", entry.place, is_certain)

    @classmethod
    def unusable(cls, entry: Entry) -> "Fault":
        """Return why a call with the right arguments gives another nothing to go on."""
        call = entry.call
        if call.ok:
            return cls.of(entry, "was sent in the same turn, so its result was unseen")
        if call.refused or call.is_unlogged:
            return cls.of(entry, "was refused" if call.refused else "has no result in the log", call.refused)
        said = (
            f": {short(call.error.strip().removesuffix('.'))}"
            if call.error and call.error != "failed"
            else ""
        )
        words = ("gave no clear result" if call.unknown else "failed") + said
        return cls.of(entry, words, not entry.is_unclear)


@dataclass(slots=True)
class ConditionJudge:
    """Tests conditions for one call. `facts` has the inputs and outputs, by name."""

    sop: Sop
    history: History
    entry: Entry
    facts: Values
    is_log: bool
    _sources: dict[str, Entry] = field(default_factory=dict)  # the call that each value is read from

    def fault(self, rule: Rule) -> Fault | None:
        """Return why a rule's conditions are not known to hold, or None if they do."""
        faults: list[Fault] = []

        def truth_of(test: Comparison) -> Truth:
            try:
                (self._test_failure if test.tests_failure else self._test_values)(test)
            except Fault as fault:
                faults.append(fault)
                return False if fault.is_certain else UNKNOWN
            return True

        if (truth := combine(rule.conditions, truth_of)) is True:
            return None
        own = [fault for fault in faults if fault.is_certain is (truth is False)]
        why = ", and ".join(dict.fromkeys(fault.why for fault in own))
        return Fault(why, next((f.rests_on for f in own if f.rests_on is not None), None), truth is False)

    def _test_failure(self, test: Comparison) -> None:
        def is_usable(each: Entry) -> bool:
            return not each.call.refused and self.history.came_first(each.call, self.entry.call)

        def judge(each: Entry) -> None:
            call = each.call
            # A write that got no reply neither failed nor did not.
            is_open = call.is_unlogged or each.is_unclear or (call.unknown and self.history.is_write(call))
            if is_open or not test.evaluate({failure_of(test.name): not call.ok}):
                raise Fault.of(each, "succeeded") if call.ok else Fault.unusable(each)

        _agree([partial(judge, each) for each in self._lookups(test.name, is_usable)])

    def _test_values(self, test: Comparison) -> None:
        """Test a comparison on each result that the call may rest on."""
        names = [test.name, *(operand.text for operand in test.operands if operand.kind != "literal")]
        fields = {name: found for name in names if (found := self._field_of(name, test))}
        tools = dict(reversed(fields.values()))
        choices = [self._results(tool, find, test) for tool, find in tools.items()]

        def judge(chosen: tuple[Entry, ...]) -> None:
            by_tool = dict(zip(tools, chosen, strict=True))
            self._sources = {name: by_tool[tool] for name, (tool, _) in fields.items()}
            known: dict[str, Json] = {}
            for name in names:
                found = self._read(name, fields[name][1], test) if name in fields else self._given(name, test)
                known.update((normalize_name(name), value) for value in found)
            self._compare(test, known)

        _agree([partial(judge, chosen) for chosen in islice(product(*choices), LATEST)])

    def _compare(self, test: Comparison, known: Values) -> None:
        truth = test.evaluate(known)
        names = [test.name, *(operand.text for operand in test.operands if operand.is_named_in(known))]
        values = [known.get(normalize_name(name)) for name in names]
        if text := next((name for name in names[1:] if self._may_be_text(name, test)), None):
            why = f"{self._said(test.name, known)}, and no tool `{text.partition('.')[0]}` had been called"
            raise Fault(f'{why}. If `{text}` is text, write "{text}"' if truth else why, None, not truth)
        are_ids = len(names) == 2 and any(id_noun(name.rpartition(".")[2]) is not None for name in names)
        if truth is True and test.operator == "is" and are_ids and not (None in values or UNKNOWN in values):
            truth = is_same_id(*values)
        if truth is True and not _is_mismatched(test, values[0]):
            return
        said = " and ".join(self._said(name, known) for name in names)
        if truth is not False and UNKNOWN not in values:
            said += f", which cannot be compared{'' if names[1:] else f' with {test.value}'}"
        raise Fault(
            said, next((self._sources[n].place for n in names if n in self._sources), None), truth is False
        )

    def _field_of(self, name: str, test: Comparison) -> tuple[str, _Find] | None:
        """Return the tool whose result holds a name's value, and how to find it there. None if none does."""
        key, entry = normalize_name(name), self.entry
        if "." in name and name in test.names:
            tool, *path = name.split(".")
            is_argument = key in entry.arguments and tool not in self.history.by_tool
            if is_argument or self._may_be_text(name, test):
                return None
            return tool, partial(find_field, path=path, labels=[operand.text for operand in test.operands])
        output, spec = self.sop.outputs_by_name.get(key), self.history.specs.get(entry.call.name)
        is_argument = key in entry.arguments or key in map(normalize_name, spec.arguments if spec else ())
        return (output.tool, output.find_in) if output and output.tool and not is_argument else None

    def _given(self, name: str, test: Comparison) -> list[Json]:
        """Return the value of an argument, an input or a judgement in a list, which is empty for none."""
        key, entry = normalize_name(name), self.entry
        if key in entry.arguments:
            value, fact = entry.arguments[key], self.facts.get(key, UNKNOWN)
            is_nested = fact is not UNKNOWN and key not in map(normalize_name, entry.call.arguments)
            return [UNKNOWN if is_nested and not values_equal(value, fact) else value]
        if self._may_be_text(name, test):
            return [name]
        if key in self.facts:
            return [self.facts[key]]
        return [UNKNOWN] if name == test.name and not entry.call.has_arguments else []

    def _may_be_text(self, name: str, test: Comparison) -> bool:
        """True for an operand such as `notes.txt`, which names a tool that nothing else does."""
        tool, dot, _ = name.partition(".")
        if not dot or name not in test.names[1:] or test.is_ordering or _LIKE_A_FIELD.fullmatch(name):
            return False
        known = self.history.by_tool, self.history.specs, self.sop.own_tools, self.entry.arguments
        return not any(tool in each for each in known)

    def _results(self, tool: str, find: _Find, test: Comparison) -> Sequence[Entry]:
        def has_field(each: Entry) -> bool:
            with suppress(KeyError):
                return each.result is not UNKNOWN and find(each.result) is not UNKNOWN
            return False

        def is_usable(each: Entry) -> bool:
            # A result that reports a failure, as `{"status": "error"}` does, still gives its fields.
            call = each.call
            return saw(call, self.entry.call) and (call.ok or call.is_unlogged or has_field(each))

        found = self._lookups(tool, is_usable)
        return found if test.tests_absence or not found[1:] else list(filter(has_field, found)) or found

    def _read(self, name: str, find: _Find, test: Comparison) -> list[Json]:
        """Return a field of the result that the call rests on, in a list that is empty if it is absent."""
        entry = self._sources[name]
        if entry.result is UNKNOWN:
            raise Fault.of(entry, "has no whole result in the log", False)
        if not entry.call.ok and (test.operator in OPPOSITES or test.tests_absence or test.is_ordering):
            raise Fault.unusable(entry)
        try:
            return [find(entry.result)]
        except InSeveralRows:
            raise Fault.of(entry, f"returned several rows, so `{name}` has no one value", False) from None
        except KeyError:
            if not isinstance(value := payload(entry.result), dict | list | None):
                raise Fault.of(
                    entry, f"returned {short(value)}, which has no field `{name}`", False
                ) from None
            if test.tests_absence:
                return []
            is_certain = not (self.is_log and value)  # the SOP may misspell it
            raise Fault.of(entry, f"returned no `{name.partition('.')[2] or name}`", is_certain) from None

    def _lookups(self, tool: str, is_usable: Callable[[Entry], bool]) -> Sequence[Entry]:
        """Return the latest call to a tool about each record that the call may rest on, or raise Fault."""
        entry, calls = self.entry, self.history.by_tool.get(tool, ())
        if not calls:
            raise Fault(f"`{tool}` had not been called")
        is_blind = not (entry.call.has_arguments and calls[-1].call.has_arguments)
        if is_blind and any(each.call.arguments or not each.call.has_arguments for each in calls[-LATEST:]):
            raise Fault.of(calls[-1], "may be about another record, as the log lacks arguments", False)
        # Most often it is the latest, and was given only an id that this call has too.
        asked_for = calls[-1].call.arguments
        is_own = len(asked_for) == 1 and asked_for.items() <= entry.call.arguments.items()
        if is_own and id_noun(*asked_for) and is_usable(calls[-1]):
            return calls[-1:]
        keys = list(keys_of(entry.call.arguments, tool_noun(entry.call.name)))
        links = [(e, *e.lookup.link(keys)) for e in self.history.holding(tool, {key.text for key in keys})]
        usable = [each for each in links if is_usable(each[0])]
        if (best := max((link for _, link, *_ in usable), default=Link.OTHER)) <= Link.UNSURE:
            nearest, link, _, words = max(links, key=lambda each: (each[1], each in usable))
            raise Fault.of(nearest, words, link is Link.OTHER) if words else unseen(nearest, entry.call)
        found: dict[object, Entry] = {}
        for each, link, texts, _ in usable:
            asked = [key for key in each.lookup.asked if key.is_id] or each.lookup.asked
            for record in (texts or [frozenset(key.text for key in asked)]) if link is best else ():
                found.setdefault(record, each)
        sought = {key.text for each in found.values() for key in each.lookup.asked}
        names = {key.name for key in keys if key.text in sought and (key.is_id or looks_like_id(key.text))}
        # Nor does the payee's record stand for the payer's.
        names |= {
            key.name for key in keys if names and key.name.startswith(("from_", "source_")) and key.is_id
        }
        if missed := next((key for key in keys if key.name in names and key.text not in found), None):
            raise Fault(f"`{tool}` had not been called for {short(missed.text)}", is_certain=False)
        records = list(dict.fromkeys(found.values()))
        own = (e for e in records if any(is_same_id(self.facts.get(k.name), k.text) for k in e.lookup.asked))
        return (best is Link.NO_SIGN and list(own)) or records

    def _said(self, name: str, known: Values) -> str:
        key, call = normalize_name(name), self.entry.call
        if known.get(key) is not UNKNOWN:
            where = f" (call {self._sources[name].place})" if name in self._sources else ""
            return f"`{name}` was {short(known[key]) if key in known else 'missing'}{where}"
        if key in self.entry.arguments or not call.has_arguments:
            return (
                f"`{name}` was given several values"
                if call.arguments
                else "the log lacks the call's arguments"
            )
        if key in self.sop.outputs_by_name or not self.is_log:
            return f"`{name}` is not known"
        return f"the log does not hold `{name}`, which belongs in its `inputs` if it is an input"


def _agree(tests: Sequence[Callable[[], None]]) -> None:
    """Run a test on each result that may count. Raises its Fault, which is certain only if all have one."""
    faults = []
    for test in tests:
        try:
            test()
        except Fault as fault:
            faults.append(fault)
    if not faults:
        return
    first = faults[0]
    if len(faults) < len(tests) or (first.is_certain and not all(each.is_certain for each in faults)):
        raise Fault(f"{first.why}, though another result may be the one", first.rests_on, False)
    raise first


def unseen(entry: Entry, later: ToolCall) -> Fault:
    """Return why an earlier call with the right arguments gave a later one nothing to go on."""
    if entry.call.is_unlogged and not saw(entry.call, later):
        return Fault.of(entry, "was sent in the same turn, so its result was unseen")
    return Fault.unusable(entry)


def _is_mismatched(test: Comparison, value: Json) -> bool:
    """True for a test such as "is not expired" of a date, which holds only since a date is not that word."""
    if test.operator not in ("is not", "is not one of"):
        return False
    words = (each.text for each in test.operands if each.kind == "literal" and each.text.isalpha())
    is_worded = any(word not in SIGNS and not values_equal(word, None) for word in words)
    return is_worded and (isinstance(value, list | dict) or ordinal(value) is not None)
