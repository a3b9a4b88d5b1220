"""Test an only-if rule on the results that an agent had seen, and put the evidence in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from sopeval.core.events import saw
from sopeval.core.records import ToolCall
from sopeval.core.results import payload
from sopeval.core.values import Json, normalize_name, short, values_equal
from sopeval.sop.conditions import SIGNS, UNKNOWN, Comparison, Truth, Values, combine, failure_of, ordinal
from sopeval.sop.judging.arguments import id_noun, is_same_id
from sopeval.sop.judging.history import Entry, History, is_about, likeliest
from sopeval.sop.model import InSeveralRows, Rule, Sop, find_field

_LATEST = 100  # of the calls about one record, which are searched for a result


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
        said = f": {short(' '.join(call.error.split()))}" if call.error and call.error != "failed" else ""
        return cls.of(entry, ("gave no clear result" if call.unknown else "failed") + said.removesuffix("."))


@dataclass(slots=True)
class ConditionJudge:
    """Tests conditions for one call. `facts` has the inputs and outputs, by name."""

    sop: Sop
    history: History
    entry: Entry
    facts: Values
    is_log: bool
    _sources: dict[str, int] = field(default_factory=dict)  # the call that each value was read from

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

        for each in self._lookups(test.name, is_usable):
            # A call whose outcome is unknown neither failed nor did not.
            if each.call.unknown or not test.evaluate({failure_of(test.name): not each.call.ok}):
                raise Fault.of(each, "succeeded") if each.call.ok else Fault.unusable(each)

    def _test_values(self, test: Comparison) -> None:
        known: dict[str, Json] = {}
        for name in (test.name, *(operand.text for operand in test.operands if operand.kind != "literal")):
            for value in self._value(name, test):
                known[normalize_name(name)] = value
        truth = test.evaluate(known)
        names = [test.name, *(operand.text for operand in test.operands if operand.is_named_in(known))]
        values = [known.get(normalize_name(name)) for name in names]
        if text := next((name for name in names[1:] if self._may_be_text(name, test)), None):
            why = f"{self._said(test.name, known)}, and no tool `{text.partition('.')[0]}` had been called"
            raise Fault(f'{why}. If `{text}` is text, write "{text}"' if truth else why, None, not truth)
        are_ids = len(names) == 2 and any(id_noun(name.rpartition(".")[2]) is not None for name in names)
        if truth is True and test.operator == "is" and are_ids and None not in values:
            truth = is_same_id(*values)
        if truth is True and not _is_mismatched(test, values[0]):
            return
        said = " and ".join(self._said(name, known) for name in names)
        if truth is not False and UNKNOWN not in values:
            said += f", which cannot be compared{'' if names[1:] else f' with {test.value}'}"
        raise Fault(said, next((self._sources[n] for n in names if n in self._sources), None), truth is False)

    def _value(self, name: str, test: Comparison) -> list[Json]:
        """Return a name's value in a list, which is empty if it has none."""
        key, entry = normalize_name(name), self.entry
        if "." in name and name in test.names:
            tool, *path = name.split(".")
            is_text = self._may_be_text(name, test)
            return [name] if is_text else self._field(tool, name, partial(find_field, path=path), test)
        if key in entry.arguments:
            return [entry.arguments[key]]
        output, spec = self.sop.outputs_by_name.get(key), self.history.specs.get(entry.call.name)
        if output and output.tool and not (spec and key in map(normalize_name, spec.arguments)):
            return self._field(output.tool, name, output.find_in, test)
        if key in self.facts:
            return [self.facts[key]]
        return [UNKNOWN] if name == test.name and not entry.call.has_arguments else []

    def _may_be_text(self, name: str, test: Comparison) -> bool:
        """True for an operand such as `notes.txt`, which names a tool that nothing else does."""
        tool, dot, _ = name.partition(".")
        if not dot or name not in test.names[1:] or test.is_ordering:
            return False
        return not any(
            tool in known for known in (self.history.by_tool, self.history.specs, self.sop.own_tools)
        )

    def _field(self, tool: str, name: str, find: Callable[[Json], Json], test: Comparison) -> list[Json]:
        """Return a field of the result that the call rests on, in a list that is empty if it is absent."""

        def read(each: Entry) -> list[Json]:
            if each.result is UNKNOWN:
                raise Fault.of(each, "has no whole result in the log", False)
            try:
                return [find(each.result)]
            except InSeveralRows:
                raise Fault.of(each, f"returned several rows, so `{name}` has no one value", False) from None
            except KeyError:
                if isinstance(value := payload(each.result), dict | list | None) or not each.call.ok:
                    return []
                raise Fault.of(each, f"returned {short(value)}, which has no field `{name}`", False) from None

        def is_usable(each: Entry) -> bool:
            call = each.call
            # A result that reports a failure, as `{"status": "error"}` does, still gives its fields.
            return saw(call, self.entry.call) and bool(
                call.ok or call.is_unlogged or (call.result and read(each))
            )

        first, *others = self._lookups(tool, is_usable)
        found, self._sources[name] = read(first), first.place
        if other := next((each for each in others if read(each) != found), None):
            raise Fault.of(
                first, f"gave another `{name}` than call {other.place}, and either may count", False
            )
        if not (found or test.tests_absence):
            raise Fault.of(first, f"returned no `{name.partition('.')[2] or name}`", not self.is_log)
        return found

    def _lookups(self, tool: str, is_usable: Callable[[Entry], bool]) -> Sequence[Entry]:
        """Return the calls to a tool that the call may rest on, the latest first. Raises Fault for none."""
        entry = self.entry
        for last in self.history.by_tool.get(tool, ())[
            -1:
        ]:  # most often it is this one, which needs no index
            if (
                last.arguments
                and last.arguments.items() <= entry.arguments.items()
                and is_about(last, entry) is True
                and is_usable(last)
            ):
                return [last]
        records = list(self.history.records(tool, entry))
        latest = [next(filter(is_usable, islice(reversed(calls), _LATEST)), None) for _, calls in records]
        if usable := [
            (is_linked, each) for (is_linked, _), each in zip(records, latest, strict=True) if each
        ]:
            found = likeliest(entry, usable, self.facts)
            if about := [each for each in found if is_about(each, entry) is True]:
                return about
            given = ", ".join(f"{name} {short(text)}" for name, text in found[0].ids().items())
            why = (
                f"was called with {given or 'arguments that the log lacks'}, and may be about another record"
            )
            raise Fault.of(found[0], why, False)
        if records:
            raise unseen(max((calls[-1] for _, calls in records), key=lambda each: each.place), entry.call)
        for last in self.history.by_tool.get(tool, ())[-1:]:
            ours, theirs = entry.ids(), last.record_ids()
            name = next(name for name, text in theirs.items() if ours.get(name, text) != text)
            raise Fault.of(last, f"was called with {name} {short(theirs[name])}, not {short(ours[name])}")
        raise Fault(f"`{tool}` had not been called")

    def _said(self, name: str, known: Values) -> str:
        key, call = normalize_name(name), self.entry.call
        if known.get(key) is not UNKNOWN:
            where = f" (call {self._sources[name]})" if name in self._sources else ""
            return f"`{name}` was {(short(known[key]) or 'blank') if key in known else 'missing'}{where}"
        if key in self.entry.arguments or not call.has_arguments:
            return (
                f"`{name}` was given several values"
                if call.arguments
                else "the log lacks the call's arguments"
            )
        if key in self.sop.outputs_by_name or not self.is_log:
            return f"`{name}` is not known"
        return f"the log does not hold `{name}`, which belongs in its `inputs` if it is an input"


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
