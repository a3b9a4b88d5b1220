"""Check one step against the calls that really happened. The ground truth is out of reach here.

A reason names what is missing or wrong, and never the right value.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from sopeval.core.tools import ToolResult, ToolSpec
from sopeval.core.values import Json, canonical, normalize_name, structure, to_text, values_equal
from sopeval.sop.model import Output, Step
from sopeval.sop.step_report import as_declared, is_of_type, read_report


class Refusal(Exception):
    """The model tried something that the step does not allow. The message says why."""


@dataclass(frozen=True)
class Made:
    """A call that reached its tool."""

    name: str
    arguments: Mapping[str, Json]
    result: ToolResult

    @cached_property
    def value(self) -> Json:
        text = self.result.text
        nested = structure(text) if text[:1] in ("{", "[") else None
        return {'""': "", "null": None}.get(text, text) if nested is None else nested


@dataclass
class Ledger:
    """What a run has established. Names are reduced by `key`."""

    values: dict[str, Json]
    """The task's inputs, and the outputs accepted so far."""
    id_name: str | None
    steps: dict[str, int] = field(default_factory=dict)
    """The step that gave each output."""


@dataclass
class StepCheck:
    step: Step
    specs: Mapping[str, ToolSpec]
    ledger: Ledger
    calls: list[Made] = field(default_factory=list)
    _questioned: set[tuple[str, object]] = field(default_factory=set)

    def objection(self, arguments: Mapping[str, Json]) -> str | None:
        """Why a call with these arguments would be no evidence for this task."""
        known = self.ledger.values
        for name, value in arguments.items():
            held = known.get(normalize_name(name))
            if (
                held in (None, "")
                or isinstance(held, list | dict)
                or values_equal(value, held)
                or self._has_seen(value)
            ):
                continue
            if normalize_name(name) == self.ledger.id_name:
                if not any(values_equal(value, part) for part in _parts(known)):
                    return f"{name} is not this task's. Pass it unchanged."
            # An argument can share its name with an output by chance, so this doubt is raised only once.
            elif (
                normalize_name(name) in self.ledger.steps
                and (doubt := (name, canonical(value))) not in self._questioned
            ):
                self._questioned.add(doubt)
                return (
                    f"{name} is not the value that step {self.ledger.steps[normalize_name(name)]} gave. "
                    "Pass that value, or repeat the call if this step needs another."
                )
        return None

    def _has_seen(self, value: Json) -> bool:
        """Whether the step quotes the value, or one of its own results holds it."""
        results = [call.value for call in self.calls if call.result.ok]
        return f"`{to_text(value)}`" in self.step.body or any(
            values_equal(value, part) for part in _parts(results)
        )

    @property
    def pending(self) -> list[str]:
        """The required tools that have not been called properly yet."""
        tried = {call.name for call in self.calls if self._is_proper(call)}
        return [name for name in self.step.required_tools if name not in tried]

    @property
    def asked(self) -> list[Output]:
        """The outputs that only the model can give: its judgements, and what no result holds."""
        return [output for output in self.step.outputs if not self._evidence(output)]

    @property
    def wanted(self) -> list[Output]:
        """Those of `asked` that may have a value. The rest must be null, which their schemas forbid."""
        answered = {call.name for call in self.calls if call.result.ok}
        return [output for output in self.asked if output.tool is None or output.tool in answered]

    @property
    def found(self) -> dict[str, Json]:
        """The outputs that the results hold."""
        return {output.name: values[-1] for output in self.step.outputs if (values := self._evidence(output))}

    @property
    def needs_no_report(self) -> bool:
        """Whether the results say it all. A last tool that gives an output shows that no call is to come."""
        sources = {output.tool for output in self.step.outputs}
        last = self.step.tools[-1].name if self.step.tools else None
        return last is not None and last in sources and not self.pending and not self.asked

    def accept(self, report: str, *, fill: bool) -> dict[str, Json]:
        """The step's outputs, or Refusal. With `fill`, what the calls settle need not be reported."""
        self.require_tools()
        wanted = self.wanted if fill else list(self.step.outputs)
        given = read_report(report, self.step.outputs, wanted[0] if len(wanted) == 1 else None)
        if missing := [output.name for output in wanted if output.name not in given]:
            raise Refusal(f"The report of step {self.step.number} has no value for: {', '.join(missing)}.")
        checked = {o.name: self._checked(o, given[o.name]) for o in self.step.outputs if o.name in given}
        settled = self.found | checked
        return settled | {output.name: None for output in self.step.outputs if output.name not in settled}

    def reads_as_report(self, text: str) -> bool:
        """Whether words that a model wrote unasked hold the step's outputs, rather than mere talk."""
        asked = self.asked
        if self.pending or not text.strip():
            return False
        is_bare = len(asked) == 1 and asked[0].kind not in ("text", "list") and is_of_type(asked[0], text)
        return not asked or is_bare or bool(read_report(text, self.step.outputs))

    def require_tools(self) -> None:
        if pending := self.pending:
            names = ", ".join(pending)
            raise Refusal(f"Step {self.step.number} is not done: it needs a successful call to {names}.")

    def _is_proper(self, call: Made) -> bool:
        """A call that failed counts too, if the model is not to blame: the SOP may say how to go on."""
        if call.result.ok:
            return True
        spec, given = self.specs.get(call.name), call.arguments
        if spec is None or not set(spec.required) <= set(given) <= set(spec.arguments):
            return False
        # A tool may turn down the task's own data. The model then has nothing better to pass.
        return not call.result.bad_call or all(
            normalize_name(name) in self.ledger.values
            and values_equal(value, self.ledger.values[normalize_name(name)])
            for name, value in given.items()
        )

    def _checked(self, output: Output, value: Json) -> Json:
        if output.tool is None:
            if not is_of_type(output, value):
                form = f"one of: {', '.join(output.labels)}" if output.labels else output.kind
                raise Refusal(f"{output.name} must be {'a ' if form == 'number' else ''}{form}.")
            return as_declared(output, value)
        results = [call.value for call in self.calls if call.name == output.tool and call.result.ok]
        # A result that lacks the output's name may hold its value under another.
        options = self._evidence(output) or [None, *(part for result in results for part in _parts(result))]
        for option in reversed(options):
            if values_equal(value, option):
                return option
        if not results:
            raise Refusal(f"{output.tool} gave no result. Call it again, or report {output.name} as null.")
        raise Refusal(f"{output.name} does not agree with what {output.tool} returned.")

    def _evidence(self, output: Output) -> list[Json]:
        """The output's value in each result of its tool that has one."""
        values = []
        for call in self.calls:
            if call.name == output.tool and call.result.ok:
                try:
                    value = output.find_in(call.value)
                except KeyError:
                    continue
                is_bare = value is call.value and is_of_type(output, value)  # it came as text, whatever it is
                values.append(as_declared(output, value) if is_bare else value)
        return values


def _parts(value: Json) -> Iterator[Json]:
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)
