"""Carry out an SOP faithfully. This gives each task its expected tools, and `reference` its moves."""

from collections.abc import Callable, Mapping

from sopeval.core.errors import ToolError
from sopeval.core.records import ExpectedStep, ToolCall, result_hash
from sopeval.core.tools import ToolSpec, as_json, result_text
from sopeval.core.values import Json, normalize_name, number, structure, values_equal
from sopeval.sop.model import Output, Step
from sopeval.sop.rules import Facts, Rules

# Makes a call and returns its result, or raises ToolError.
Caller = Callable[[str, dict[str, Json]], Json]


class CannotFollow(Exception):
    """The SOP asks for something that neither its markup nor the domain's rules can supply."""


class Unstated(CannotFollow):
    """Nothing supplies it, as opposed to a rule that fails. In an SOP with no rules.py this is usual."""


class Executor:
    """The state of one task on its way through an SOP."""

    def __init__(self, inputs: Mapping[str, Json], rules: Rules, specs: Mapping[str, ToolSpec]) -> None:
        self.known = {normalize_name(name): value for name, value in inputs.items()}
        self.answer: dict[str, Json] = {}
        self.next_step: int | None = 1
        """None once a Next line has finished the SOP. Past the last step, it is over too."""
        self._rules = rules
        self._specs = specs

    def perform(self, step: Step, call: Caller) -> ExpectedStep:
        """Make the step's required calls, work out its outputs, and take its branch.

        Only declared outputs outlive a step, so an SOP that this can follow also works step by step
        in fresh contexts.
        """
        facts, calls = Facts(self.known), []
        for tool in step.required_tools:
            for arguments in self._calls_to(tool, step, facts):
                try:
                    facts.add_result(tool, result := call(tool, arguments))
                    calls.append(successful_call(tool, arguments, result))
                except ToolError as error:
                    calls.append(ToolCall(name=tool, arguments=arguments, ok=False, error=str(error)))
        outputs = {}
        for output in step.outputs:
            outputs[output.name] = self._value_of(output, step, facts)
            facts.add(output.name, outputs[output.name])
            self.known[normalize_name(output.name)] = outputs[output.name]
            if output.is_answer:
                self.answer[output.name] = outputs[output.name]
        branch = step.branch_taken(self.known)
        self.next_step = branch.go_to if branch else step.number + 1
        self.answer.update(branch.finish_with if branch else ())
        return ExpectedStep(step=step.number, tool_calls=calls, outputs=outputs)

    def _calls_to(self, tool: str, step: Step, facts: Facts) -> list[dict[str, Json]]:
        if tool not in self._specs:
            raise Unstated(f"step {step.number} names the tool `{tool}`, which does not exist")
        rule = self._rules.tool_calls.get(tool)
        calls = []
        planned = _apply(rule, facts, step) if rule else [{}]
        if not isinstance(planned, list) or not all(isinstance(given, dict) for given in planned):
            raise CannotFollow(
                f"the rule for calls to `{tool}` must return a list of dicts, one for each call"
            )
        for given in planned:
            needed = [name for name in self._specs[tool].required if name not in given]
            if lacking := [name for name in needed if name not in facts]:
                raise Unstated(f"step {step.number} has no value for `{lacking[0]}`, which `{tool}` needs")
            calls.append(self._filled(tool, needed, facts) | given)
        return calls

    def _filled(self, tool: str, arguments: list[str], facts: Facts) -> dict[str, Json]:
        schemas = self._specs[tool].arguments
        return {name: typed(facts[name], schemas.get(name, {})) for name in arguments}

    def _value_of(self, output: Output, step: Step, facts: Facts) -> Json:
        if output.tool:
            results = facts.results(output.tool)
            try:
                return output.find_in(results[-1]) if results else None
            except KeyError:
                return None
        if rule := self._rules.outputs.get(normalize_name(output.name)):
            return _apply(rule, facts, step)
        # The step's own Next lines may state the value: "finish with `decision` = `reject`".
        branch = step.branch_taken(facts)
        for name, value in branch.finish_with if branch else ():
            if normalize_name(name) == normalize_name(output.name):
                return value
        raise Unstated(f"step {step.number} yields `{output.name}`, which no tool or rule gives")


def successful_call(tool: str, arguments: dict[str, Json], result: Json) -> ToolCall:
    return ToolCall(name=tool, arguments=arguments, result_hash=result_hash(result_text(result)))


def _apply(rule: Callable[[Facts], Json], facts: Facts, step: Step) -> Json:
    try:
        return as_json(rule(facts))
    except Unstated:
        raise
    except Exception as error:  # a user's rule can raise anything
        raise CannotFollow(
            f"in step {step.number}, the rule {rule.__name__} failed with {error!r}. Mend it or the task"
        ) from error


def typed(value: Json, schema: Mapping[str, Json]) -> Json:
    """Task inputs are text. Pass them as the type that the tool asks for, as a model would."""
    if not isinstance(value, str):
        return value
    kind = schema.get("type")
    if kind in ("integer", "number") and (exact := number(value)) is not None:
        return int(exact) if kind == "integer" and exact == int(exact) else float(exact)
    if kind == "boolean" and (values_equal(value, True) or values_equal(value, False)):
        return values_equal(value, True)
    if kind in ("array", "object") and (decoded := structure(value)) is not None:
        return decoded
    return value
