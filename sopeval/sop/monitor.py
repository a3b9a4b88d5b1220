"""Follow an agent through an SOP, and accept each step only on the evidence of its calls.

The ground truth is out of reach here. A reason names what is missing or wrong, and never the right value.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from sopeval.core.answers import pick_fields
from sopeval.core.records import ToolCall
from sopeval.core.tools import ToolSpec, result_value
from sopeval.core.values import Json, canonical, normalize_name, number, to_text, values_equal
from sopeval.sop.conditions import as_list, is_dressed_number
from sopeval.sop.engine import CannotFollow, Progress, Visit, advance, possible_exits, start, take_exit
from sopeval.sop.model import Branch, Output, Sop, ToolUse
from sopeval.sop.rule_monitor import RuleMonitor
from sopeval.sop.step_report import as_declared, is_of_type, read_report


class Refusal(Exception):
    """The agent tried something that the SOP does not allow here. The message says why."""


class Monitor:
    """One agent's way through an SOP, from its calls and reports, live or from a record."""

    def __init__(
        self, sop: Sop, inputs: Mapping[str, Json], specs: Mapping[str, ToolSpec], id_name: str | None = None
    ) -> None:
        """`id_name` is the input that identifies the task. If it is not among `inputs`, a call sets it."""
        self.sop, self.progress = sop, start(sop, inputs)
        self.step = self.progress.step or sop.steps[-1]
        """The open step, or the last one once the SOP has ended."""
        self.calls: list[ToolCall] = []
        """The open step's calls."""
        self.rules = RuleMonitor(sop, specs)
        self._specs, self._id_name = specs, id_name and normalize_name(id_name)
        self._writes = {name for name, spec in specs.items() if spec.writes}
        self._results: list[tuple[str, Json]] = []  # of those calls, by tool
        self._early: list[ToolCall] = []  # calls made ahead of their step
        self._given_in: dict[str, int] = {}  # the step that gave each output
        self._questioned: set[tuple[str, object]] = set()

    def breach(self, call: ToolCall, *, is_step_open: bool) -> str | None:
        """Return why a call may not run: it would break a rule, or it writes out of place."""
        if broken := self.rules.broken_by(call, self.progress.facts):
            return f"This call would break a rule: {' '.join(rule.text for rule in broken)}"
        step = self.step
        if call.name not in self._writes or not any(each.tools for each in self.sop.steps):
            return None
        use = next((use for use in step.tools if call.name in use.names), None)
        if use is None or not (is_step_open and self.progress.step):
            return f"{call.name} changes things, so it may be called only in an open step that lists it."
        # What the step reads first must have come back, and what it writes first must have been tried.
        seen = [c for c in self.calls if c.name in self._writes or call.turn is None or c.turn != call.turn]
        if first := self._unmet(step.tools[: step.tools.index(use)], seen):
            return f"{call.name} changes things. First call {', '.join(first)}, and read the result."
        for made in (made for made in self.calls if made.ok and made.name in use.names):
            if made.name != call.name or values_equal(made.arguments, call.arguments):
                return f"This step has already called {made.name}, which changes things."
        for item in self.progress.items:
            given, due = (
                pick_fields(call.arguments, [item.loop.item]),
                self.progress.facts[normalize_name(item.loop.item)],
            )
            if not all(values_equal(value, due) for value in given.values()):
                return f"{call.name} changes things, and this is not the turn of that {item.loop.item}."
        return None

    def objection(self, arguments: Mapping[str, Json]) -> str | None:
        """Return why a call with these arguments would be no evidence for this task, if it would not."""
        facts = self.progress.facts
        for name, value in arguments.items():
            held = facts.get(fact := normalize_name(name))
            if held in (None, "") or isinstance(held, list | dict) or values_equal(value, held):
                continue
            if f"`{to_text(value)}`" in self.step.body or _holds([r for _, r in self._results], value):
                continue
            if fact == self._id_name:
                if not _holds(facts, value):
                    return f"{name} is not this task's. Pass it unchanged."
            # An argument can share its name with an output by chance, so this doubt is raised only once.
            elif fact in self._given_in and (doubt := (name, canonical(value))) not in self._questioned:
                self._questioned.add(doubt)
                return (
                    f"{name} is not the value that step {self._given_in[fact]} gave. "
                    "Pass that value, or repeat the call if this step needs another."
                )
        return None

    def observe(self, call: ToolCall, *, in_step: bool = False) -> None:
        """Take in a call and its result. One that the open step does not use waits for a step that does."""
        self.rules.observe(call, self.progress.facts)
        if not call.refused:
            self._claim(call, in_step)

    def _claim(self, call: ToolCall, in_step: bool = False) -> None:
        for name, value in call.arguments.items():
            if call.ok and normalize_name(name) == self._id_name:
                self.progress = replace(self.progress, facts={self._id_name: value, **self.progress.facts})
        if not (self.progress.step and (in_step or call.name in self.step.named_tools)):
            self._early.append(call)
            return
        self.calls.append(call)
        if call.ok:
            self._results.append((call.name, result_value(call.result or "")))

    def close(self, report: str, *, fill: bool) -> Visit:
        """Accept the open step's report and move on, or raise Refusal.

        With `fill`, the outputs that the results hold need not be reported.
        """
        self.require_tools()
        step = self.step
        wanted = self.wanted if fill else list(step.outputs)
        given = read_report(report, step.outputs, wanted[0] if len(wanted) == 1 else None)
        if missing := [output.name for output in wanted if output.name not in given]:
            raise Refusal(f"The report of step {step.number} has no value for: {', '.join(missing)}.")
        outputs = self.found | {
            o.name: self._checked(o, given[o.name]) for o in step.outputs if o.name in given
        }
        outputs |= {output.name: None for output in step.outputs if output.name not in outputs}
        try:
            (progress,) = advance(self.sop, self.progress, outputs, self.calls)
        except CannotFollow as problem:
            raise Refusal(f"The report cannot be used: {problem}.") from None
        return self._move_to(progress)

    def exits_for(self, outputs: Mapping[str, Json]) -> list[Branch | None]:
        """Return the open step's exits that these outputs allow. Any other output is unknown."""
        facts = self.progress.facts_with(self.sop, outputs, self.calls)
        return possible_exits(self.step, facts, self.progress.repeats)

    def close_on_trust(self, outputs: Mapping[str, Json], branch: Branch | None) -> Visit:
        """Leave the open step by this exit, with nothing checked. Raises CannotFollow."""
        return self._move_to(take_exit(self.sop, self.progress, branch, outputs, self.calls)[0])

    def _move_to(self, progress: Progress) -> Visit:
        self.progress, visit = progress, progress.path[-1]
        self._given_in |= {normalize_name(name): visit.step.number for name in visit.outputs}
        if progress.step:
            self.step, self.calls, self._results, self._questioned = progress.step, [], [], set()
            # In a loop, or before a write, a result that was fetched ahead of its step may be out of date.
            is_stale = self.sop.repeats_steps or any(call.name in self._writes for call in visit.calls)
            early, self._early = [] if is_stale else self._early, []
            for call in early:
                if call.name in self.step.named_tools and not self.objection(call.arguments):
                    self._claim(call)
                else:
                    self._early.append(call)
        return visit

    def require_tools(self) -> None:
        if pending := self.pending:
            names = ", ".join(pending)
            raise Refusal(f"Step {self.step.number} is not done: it needs a successful call to {names}.")

    @property
    def pending(self) -> list[str]:
        """The required tools that have not been called properly yet."""
        return self._unmet(self.step.tools, self.calls)

    def _unmet(self, uses: Sequence[ToolUse], calls: Sequence[ToolCall]) -> list[str]:
        tried = {call.name for call in calls if self._is_proper(call)}
        return [" or ".join(use.names) for use in uses if not use.optional and tried.isdisjoint(use.names)]

    @property
    def found(self) -> dict[str, Json]:
        """The outputs that the results hold."""
        return {output.name: values[-1] for output in self.step.outputs if (values := self._evidence(output))}

    @property
    def asked(self) -> list[Output]:
        """The outputs that only the agent can give: its judgements, and what no result holds."""
        return [output for output in self.step.outputs if not self._evidence(output)]

    @property
    def wanted(self) -> list[Output]:
        """Those of `asked` that may have a value. The rest must be null, which their schemas forbid."""
        return [output for output in self.asked if output.tool is None or self._results_of(output.tool)]

    @property
    def can_auto_close(self) -> bool:
        """True if every required tool was called and tool results supply every output.

        The step's last tool must give one of them, which shows that no call is still to come.
        """
        step = self.step
        is_last_read = bool(step.tools) and any(o.tool in step.tools[-1].names for o in step.outputs)
        return is_last_read and not self.pending and not self.asked

    @property
    def may_end(self) -> bool:
        """True if the SOP ends in the open step, for some values of the outputs that no result holds."""
        found = self.found
        states = (take_exit(self.sop, self.progress, branch, found) for branch in self.exits_for(found))
        with suppress(CannotFollow):
            return any(state.step is None for each in states for state in each)
        return False

    @property
    def is_final(self) -> bool:
        """True if the open step is the SOP's last, with no item left and no line that goes back."""
        goes_back = any(branch.go_to for branch in self.step.branches)
        is_last_item = all(item.is_last for item in self.progress.items)
        return self.step is self.sop.steps[-1] and is_last_item and not goes_back

    def reads_as_report(self, text: str) -> bool:
        """True if words that an agent wrote unasked hold the step's outputs, and are not mere talk."""
        asked = self.asked
        if self.pending or not text.strip():
            return False
        is_bare = (
            len(asked) == 1 and asked[0].kind not in ("text", "list", "set") and is_of_type(asked[0], text)
        )
        return not asked or is_bare or bool(read_report(text, self.step.outputs))

    def _is_proper(self, call: ToolCall) -> bool:
        """True if the call succeeded, or failed through no fault of the agent's."""
        if call.ok:
            return True
        spec, given, facts = self._specs.get(call.name), call.arguments, self.progress.facts
        if spec is None or not set(spec.required) <= set(given) <= set(spec.arguments):
            return False
        # A tool may turn down the task's own data. The agent then has nothing better to pass.
        return not call.bad_call or all(
            normalize_name(name) in facts and values_equal(value, facts[normalize_name(name)])
            for name, value in given.items()
        )

    def _checked(self, output: Output, value: Json) -> Json:
        """Return a reported value as later steps see it, or raise Refusal."""
        if output.tool is None:
            if not is_of_type(output, value):
                form = f"one of: {', '.join(output.labels)}" if output.labels else output.kind
                raise Refusal(f"{output.name} must be {'a ' if form == 'number' else ''}{form}.")
            return as_declared(output, value)
        results = self._results_of(output.tool)
        # A result that lacks the output's name may hold its value under another.
        options = (
            self._evidence(output) or self._held(output) or [None, *(p for r in results for p in _parts(r))]
        )
        for option in reversed(options):
            if (
                values_equal(value, option)
                or _is_rounded(value, option)
                or (output.kind == "set" and _is_reordered(value, option))
            ):
                return option
            if (
                is_dressed_number(option)
                and (plain := number(value)) is not None
                and plain in _readings(option)
            ):
                return as_declared(replace(output, kind="number"), value)
        if not results:
            raise Refusal(f"{output.tool} gave no result. Call it again, or report {output.name} as null.")
        is_number = number(value) is not None and number(options[-1]) is not None
        hint = " Copy the number, or round it to at least one decimal place." if is_number else ""
        raise Refusal(f"{output.name} does not agree with what {output.tool} returned.{hint}")

    def _results_of(self, tool: str | None) -> list[Json]:
        names = next((use.names for use in self.step.tools if tool in use.names), (tool,))
        return [result for name, result in self._results if name in names]

    def _evidence(self, output: Output) -> list[Json]:
        """Return `_held`, less any such as `$1,200` that a Next line must order. The agent reads those."""
        is_ordered = normalize_name(output.name) in self.sop.ordered_names
        return [value for value in self._held(output) if not (is_ordered and is_dressed_number(value))]

    def _held(self, output: Output) -> list[Json]:
        """Return the output's value in each result of its tool that has one."""
        values = []
        for result in self._results_of(output.tool):
            try:
                value = output.find_in(result)
            except KeyError:
                continue
            is_bare = value is result and is_of_type(output, value)  # it came as text, whatever it is
            values.append(as_declared(output, value) if is_bare else value)
        return values


def _is_reordered(reported: Json, exact: Json) -> bool:
    one, other = as_list(reported), as_list(exact)
    return one is not None and other is not None and set(map(canonical, one)) == set(map(canonical, other))


def _is_rounded(reported: Json, exact: Json) -> bool:
    """True if `reported` is the number `exact`, rounded to one or more decimal places."""
    short, full = number(reported), number(exact)
    if short is None or full is None:
        return False
    places = -int(short.as_tuple().exponent)
    return places > 0 and abs(short - full) <= Decimal(5).scaleb(-places - 1)


def _readings(dressed: str) -> set[Decimal | None]:
    """Return the numbers that text such as `$1,200` may spell, with a comma or a point for decimals."""
    bare = re.sub(r"[^0-9.,-]", "", dressed).strip(".,")
    return {
        number(bare.replace(",", "")),
        number(bare.replace(".", "").replace(",", ".")) if "," in bare else None,
    }


def _holds(container: Json, value: Json) -> bool:
    return any(values_equal(value, part) for part in _parts(container))


def _parts(value: Json) -> Iterator[Json]:
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)
