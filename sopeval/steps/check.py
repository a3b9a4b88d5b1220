"""Check one step against the calls that really happened. The ground truth is out of reach here.

A reason names what is missing or wrong, and never the right value.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sopeval.sop.model import Output, Step
from sopeval.steps.reading import as_declared, is_of_type, read_report
from sopeval.tools.tool import ToolSpec
from sopeval.tools.toolbox import ToolResult
from sopeval.values import Json, key, same, structure


class Refusal(Exception):
    """The model tried something that the step does not allow. The message says why."""


@dataclass(frozen=True)
class Made:
    """A call that reached its tool."""

    name: str
    arguments: Mapping[str, Json]
    result: ToolResult

    @property
    def value(self) -> Json:
        nested = structure(self.result.text) if self.result.text[:1] in ("{", "[") else None
        return self.result.text if nested is None else nested


@dataclass
class StepCheck:
    step: Step
    specs: Mapping[str, ToolSpec]
    known: Mapping[str, Json]
    """The task's inputs and the outputs accepted so far, by `key(name)`."""
    fixed: Mapping[str, str]
    """Those that an argument of the same name must equal, each with where it came from."""
    calls: list[Made] = field(default_factory=list)

    def objection(self, arguments: Mapping[str, Json]) -> str | None:
        """Why a call with these arguments would be no evidence for this task."""
        for name, value in arguments.items():
            if key(name) not in self.fixed or same(value, self.known[key(name)]):
                continue
            # This step's own results may have a newer value under the name.
            if not any(
                same(value, seen) for call in self.calls if call.result.ok for seen in _parts(call.value)
            ):
                return f"{name} is not the value that {self.fixed[key(name)]} gave. Pass it unchanged."
        return None

    @property
    def pending(self) -> list[str]:
        """The required tools that have not been called properly yet."""
        tried = {call.name for call in self.calls if self._is_proper(call)}
        return [use.name for use in self.step.tools if not use.optional and use.name not in tried]

    @property
    def asked(self) -> list[Output]:
        """The outputs that only the model can give: its judgements, and what no result holds."""
        return [output for output in self.step.outputs if not self._evidence(output)]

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
        """The step's outputs, or Refusal. With `fill`, what a result holds need not be reported."""
        self.require_tools()
        wanted = self.asked if fill else list(self.step.outputs)
        given = read_report(report, self.step.outputs, wanted[0] if len(wanted) == 1 else None)
        if missing := [output.name for output in wanted if output.name not in given]:
            raise Refusal(f"The report of step {self.step.number} has no value for: {', '.join(missing)}.")
        checked = {o.name: self._checked(o, given[o.name]) for o in self.step.outputs if o.name in given}
        return self.found | checked

    def require_tools(self) -> None:
        if pending := self.pending:
            names = ", ".join(pending)
            raise Refusal(f"Step {self.step.number} is not done: it needs a successful call to {names}.")

    def _is_proper(self, call: Made) -> bool:
        """A call that failed counts too, if the model is not to blame: the SOP may say how to go on."""
        if call.result.ok:
            return True
        schema = self.specs[call.name].parameters if call.name in self.specs else {}
        given = call.arguments
        if not set(schema.get("required", ())) <= set(given) <= set(schema.get("properties", ())):
            return False
        # A tool may turn down the task's own data. The model then has nothing better to pass.
        return not call.result.bad_call or all(
            key(name) in self.known and same(value, self.known[key(name)]) for name, value in given.items()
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
            if same(value, option):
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
                    values.append(output.find_in(call.value))
                except KeyError:
                    continue
        return values


def _parts(value: Json) -> Iterator[Json]:
    yield value
    inside: Sequence[Json] = (
        list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    for item in inside:
        yield from _parts(item)
