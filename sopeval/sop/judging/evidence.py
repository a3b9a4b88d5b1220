"""Test an only-if rule on the results that an agent had seen, and put the evidence in words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sopeval.core.events import saw
from sopeval.core.records import ToolCall
from sopeval.core.results import payload
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name, short, values_equal
from sopeval.sop.conditions import SIGNS, UNKNOWN, Comparison, Truth, Values, combine, failure_of, ordinal
from sopeval.sop.judging.arguments import id_noun, is_same_id
from sopeval.sop.judging.history import Entry, History, is_about, likeliest
from sopeval.sop.model import InSeveralRows, Output, Rule, Sop, find_field

_LATEST = 100  # of the calls about one record, which are searched for a result


class Fault(NamedTuple):
    """Why a call breaks a line, or may."""

    why: str
    rests_on: int | None = None
    is_certain: bool = True


def cited(entry: Entry, words: str) -> str:
    return f"`{entry.call.name}` {words} (call {entry.place})"


def how_it_ended(call: ToolCall) -> str:
    """Return what became of a call that is not known to have succeeded."""
    if call.refused:
        return "was refused"
    if call.is_unlogged:
        return "has no result in the log"
    said = f": {short(' '.join(call.error.split()))}" if call.error and call.error != "failed" else ""
    return ("gave no clear result" if call.unknown else "failed") + said.removesuffix(".")


class _Unread(Exception):
    """A test reads a value that the agent had not fetched, or that cannot be found."""

    def __init__(self, why: str, rests_on: int | None = None, is_certain: bool = True) -> None:
        self.fault = Fault(why, rests_on, is_certain)


@dataclass(slots=True)
class ConditionJudge:
    sop: Sop
    specs: Mapping[str, ToolSpec]
    history: History
    came_first: Callable[[ToolCall, ToolCall], bool]
    is_log: bool

    def fault(self, rule: Rule, entry: Entry, facts: Values) -> Fault | None:
        """Return why a rule's conditions are not known to hold for a call, or None if they do."""
        faults: list[Fault] = []

        def truth_of(test: Comparison) -> Truth:
            try:
                fault = (
                    self._failure(test, entry, facts)
                    if test.tests_failure
                    else self._test(test, entry, facts)
                )
            except _Unread as unread:
                fault = unread.fault
            if fault is None:
                return True
            faults.append(fault)
            return False if fault.is_certain else UNKNOWN

        if (truth := combine(rule.conditions, truth_of)) is True:
            return None
        own = [fault for fault in faults if fault.is_certain is (truth is False)]
        why = ", and ".join(dict.fromkeys(fault.why for fault in own))
        return Fault(why, next((f.rests_on for f in own if f.rests_on is not None), None), truth is False)

    def _failure(self, test: Comparison, entry: Entry, facts: Values) -> Fault | None:
        def is_usable(call: ToolCall) -> bool:
            return not call.refused and self.came_first(call, entry.call)

        for each in self._lookups(test.name, entry, facts, is_usable):
            # A call whose outcome is unknown neither failed nor did not.
            if each.call.unknown or not test.evaluate({failure_of(test.name): not each.call.ok}):
                why = cited(each, "succeeded" if each.call.ok else how_it_ended(each.call))
                return Fault(why, each.place, not each.call.is_unlogged)
        return None

    def _test(self, test: Comparison, entry: Entry, facts: Values) -> Fault | None:
        known, sources = self._values(test, entry, facts)
        truth = test.evaluate(known)
        names = [test.name, *(operand.text for operand in test.operands if operand.is_named_in(known))]
        values = [known.get(normalize_name(name)) for name in names]
        is_near = (
            test.operator == "is"
            and len(names) == 2
            and any(id_noun(n.rpartition(".")[2]) is not None for n in names)
        )
        if truth is True and is_near and None not in values and not is_same_id(*values):
            truth = False
        if truth is True and not _is_mismatched(test, values[0]):
            return None
        places = (sources[name] for name in names if name in sources)
        said = " and ".join(self._said(name, known, sources, entry) for name in names)
        if truth is not False and UNKNOWN not in values:
            said += f", which cannot be compared{'' if names[1:] else f' with {test.value}'}"
        return Fault(said, next(places, None), truth is False)

    def _values(
        self, test: Comparison, entry: Entry, facts: Values
    ) -> tuple[dict[str, Json], dict[str, int]]:
        """Return the values that a test reads, and the place of the call that each came from."""
        known: dict[str, Json] = {}
        sources: dict[str, int] = {}
        spec, text = self.specs.get(entry.call.name), None
        for name in (test.name, *(operand.text for operand in test.operands if operand.kind != "literal")):
            key, output = normalize_name(name), self.sop.outputs_by_name.get(normalize_name(name))
            tool, *path = name.split(".") if name in test.names else [name]
            if not path and key in entry.arguments:
                known[key] = entry.arguments[key]
            elif path or (
                output and output.tool and not (spec and key in map(normalize_name, spec.arguments))
            ):
                if path and name != test.name and not test.is_ordering and not self._is_tool(tool):
                    known[key] = text = name  # no tool has that name, so it may be text, as `notes.txt` is
                    continue
                source = output.tool if output and output.tool and not path else tool
                sources[name], found = self._field(source, name, path or output, entry, facts, test)
                known |= {key: found[0]} if found else {}
            elif key in facts:
                known[key] = facts[key]
            elif name == test.name and not entry.call.has_arguments:
                known[key] = UNKNOWN
        if text:
            why = f"no tool `{text.partition('.')[0]}` had been called"
            if test.evaluate(known) is False:
                raise _Unread(f"{self._said(test.name, known, sources, entry)}, and {why}")
            raise _Unread(f'{why}. If `{text}` is text, write "{text}"', is_certain=False)
        return known, sources

    def _is_tool(self, name: str) -> bool:
        subjects = (tool for rule in self.sop.rules for tool in (rule.tool, *rule.others))
        tested = (t.name.partition(".")[0] for rule in self.sop.rules for t in rule.tests)
        return (
            name in self.history.by_tool
            or name in self.specs
            or name in {*self.sop.listed_tools, *subjects, *tested}
        )

    def _field(
        self,
        tool: str,
        name: str,
        source: list[str] | Output | None,
        entry: Entry,
        facts: Values,
        test: Comparison,
    ) -> tuple[int, list[Json]]:
        """Return the place of the call that a field is read from, and its value in a list, if it has one."""

        def read(each: Entry) -> list[Json]:
            result = each.result
            try:
                if result is not UNKNOWN:
                    return [
                        source.find_in(result)
                        if isinstance(source, Output)
                        else find_field(result, source or ())
                    ]
            except InSeveralRows:
                raise _Unread(
                    cited(each, f"returned several rows, so `{name}` has no one value"), each.place, False
                ) from None
            except KeyError:
                if isinstance(value := payload(result), dict | list | None) or not each.call.ok:
                    return []
                raise _Unread(
                    cited(each, f"returned {short(value)}, in which `{name}` cannot be found"),
                    each.place,
                    False,
                ) from None
            raise _Unread(cited(each, "has no whole result in the log"), each.place, False)

        def is_usable(call: ToolCall) -> bool:
            if not saw(call, entry.call):
                return False
            # A result that reports a failure, as `{"status": "error"}` does, still gives its fields.
            return (
                call.ok or call.is_unlogged or (call.result is not None and bool(read(Entry(call, 0, None))))
            )

        first, *others = self._lookups(tool, entry, facts, is_usable)
        found = read(first)
        if other := next((each for each in others if read(each) != found), None):
            why = f"`{name}` differs between calls {other.place} and {first.place}, and either may count"
            raise _Unread(why, first.place, False)
        if not found and not test.tests_absence:
            field = name.partition(".")[2] or name
            raise _Unread(cited(first, f"returned no `{field}`"), first.place, not self.is_log)
        return first.place, found

    def _lookups(
        self, tool: str, entry: Entry, facts: Values, is_usable: Callable[[ToolCall], bool]
    ) -> list[Entry]:
        """Return the calls to a tool that a call may rest on, the latest first. Raises _Unread for none."""
        usable: list[tuple[bool, Entry]] = []
        unusable: list[Entry] = []
        for is_linked, calls in self.history.records(tool, entry):
            latest = next((each for each in islice(reversed(calls), _LATEST) if is_usable(each.call)), None)
            if latest:
                usable.append((is_linked, latest))
            else:
                unusable.append(calls[-1])
        found = likeliest(entry, usable, facts) if usable else []
        if about := [each for each in found if is_about(each, entry) is True]:
            return about
        if found and not (found[0].call.has_arguments and entry.call.has_arguments):
            raise _Unread("The log does not hold a call's arguments as a JSON object", found[0].place, False)
        if found:
            why = f"was called with {_listed(found[0])}, which may be another record than this call's"
            raise _Unread(cited(found[0], why), found[0].place, False)
        if last := max(unusable, key=lambda each: each.place, default=None):
            is_unseen = not saw(last.call, entry.call) and (last.call.ok or last.call.is_unlogged)
            why = (
                "was sent in the same turn, so its result was unseen"
                if is_unseen
                else how_it_ended(last.call)
            )
            raise _Unread(cited(last, why), last.place)
        for last in self.history.by_tool.get(tool, ())[-1:]:
            ours = entry.ids()
            name, theirs = next(
                (n, text) for n, text in last.record_ids().items() if ours.get(n, text) != text
            )
            raise _Unread(
                cited(last, f"was called with {name} {short(theirs)}, not {short(ours[name])}"), last.place
            )
        raise _Unread(f"`{tool}` had not been called")

    def _said(self, name: str, known: Values, sources: Mapping[str, int], entry: Entry) -> str:
        key = normalize_name(name)
        if known.get(key) is not UNKNOWN:
            value = short(known[key]) if key in known else "missing"
            return f"`{name}` was {value or 'blank'}" + (
                f" (call {sources[name]})" if name in sources else ""
            )
        if key in entry.arguments:
            return f"`{name}` was given several values"
        if not entry.call.has_arguments:
            return "the log does not hold the call's arguments as a JSON object"
        if key in self.sop.outputs_by_name or not self.is_log:
            return f"`{name}` is not known"
        return (
            f"the log does not hold `{name}`, which belongs in the conversation's `inputs` if it is an input"
        )


def _is_mismatched(test: Comparison, value: Json) -> bool:
    """True for a test such as "is not expired" of a date, which holds only since a date is not that word."""
    words = [
        operand.text for operand in test.operands if operand.kind == "literal" and operand.text.isalpha()
    ]
    is_worded = any(word not in SIGNS and not values_equal(word, None) for word in words)
    is_no_text = isinstance(value, list | dict) or ordinal(value) is not None
    return test.operator in ("is not", "is not one of") and is_worded and is_no_text


def _listed(entry: Entry) -> str:
    return ", ".join(f"{name} {short(text)}" for name, text in entry.ids().items())
