"""A parsed SOP. Every delivery mode renders its text from this one object."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from sopeval.core.values import Json, as_object, normalize_name
from sopeval.sop.conditions import Comparison

Kind = Literal["text", "number", "yes/no", "list", "one of"]


class Line(NamedTuple):
    number: int
    text: str
    quoted: bool = False  # inside a code fence, where nothing is markup


@dataclass(frozen=True)
class ToolUse:
    name: str
    optional: bool
    line: int


@dataclass(frozen=True)
class Output:
    """A value that a step yields."""

    name: str
    kind: Kind
    labels: tuple[str, ...]
    tool: str | None
    result_path: tuple[str, ...]
    is_answer: bool
    description: str
    line: int

    def find_in(self, result: Json) -> Json:
        """Return this output's value in its tool's result. Raises KeyError if the result lacks it."""
        if (value := as_object(result)) is None:
            return result
        for name in self.result_path or (self.name,):
            value = _search(value, normalize_name(name))
        return value


def _search(value: Json, wanted: str) -> Json:
    """Return the value under a name, at the shallowest depth where the name stands."""
    level = [value]
    while level := [item for item in level if isinstance(item, dict)]:
        for name, item in (pair for mapping in level for pair in mapping.items()):
            if normalize_name(name) == wanted:
                return item
        level = [item for mapping in level for item in mapping.values()]
    raise KeyError(wanted)


@dataclass(frozen=True)
class Branch:
    """A line under **Next**. With no `go_to`, it finishes the SOP."""

    conditions: tuple[Comparison, ...]
    go_to: int | None
    finish_with: tuple[tuple[str, str], ...]
    line: int


@dataclass(frozen=True)
class Step:
    number: int
    title: str
    body: str
    tools: tuple[ToolUse, ...]
    outputs: tuple[Output, ...]
    branches: tuple[Branch, ...]
    line: int
    prose: tuple[Line, ...] = ()
    """Each bullet or paragraph that is not markup, on one line."""

    @cached_property
    def text(self) -> str:
        return f"### {self.number}. {self.title}\n{self.body}".strip()

    @property
    def required_tools(self) -> list[str]:
        return [use.name for use in self.tools if not use.optional]

    @cached_property
    def named_tools(self) -> list[str]:
        """The tools that the step lists, or takes an output from."""
        names = (*(use.name for use in self.tools), *(output.tool for output in self.outputs))
        return list(dict.fromkeys(filter(None, names)))

    @cached_property
    def exits(self) -> tuple[Branch | None, ...]:
        """Each way out: the Next lines down to an Otherwise, or else all of them and None, for no match."""
        last = next((i for i, branch in enumerate(self.branches) if not branch.conditions), None)
        return (*self.branches, None) if last is None else self.branches[: last + 1]


@dataclass(frozen=True)
class Sop:
    name: str
    version: int
    preamble: str
    steps: tuple[Step, ...]
    informal_answers: tuple[Output, ...] = ()
    """The answer of an informal SOP, which is all preamble and has no step to declare it."""

    @cached_property
    def text(self) -> str:
        """The whole SOP as a model sees it: everything but the front matter."""
        return "\n\n".join([self.preamble, *(step.text for step in self.steps)]).strip()

    @cached_property
    def answer_fields(self) -> dict[str, Output]:
        """The answer's schema. A field that several steps yield counts by its last declaration."""
        outputs = (*self.informal_answers, *(output for step in self.steps for output in step.outputs))
        return {output.name: output for output in outputs if output.is_answer}

    def answer_name(self, name: str) -> str:
        """Return an answer field's name as it is declared, however `name` spells it."""
        return next((own for own in self.answer_fields if normalize_name(own) == normalize_name(name)), name)

    @cached_property
    def tested_inputs(self) -> list[str]:
        """The names that Next lines test although no step yields them."""
        yielded = {normalize_name(output.name) for step in self.steps for output in step.outputs}
        return list(dict.fromkeys(t.name for t in self._tests if normalize_name(t.name) not in yielded))

    @cached_property
    def ordered_names(self) -> set[str]:
        """The normalized names that a Next line compares with a number."""
        return {normalize_name(test.name) for test in self._tests if test.is_ordering}

    @property
    def _tests(self) -> list[Comparison]:
        return [test for step in self.steps for branch in step.branches for test in branch.conditions]

    @property
    def is_branching(self) -> bool:
        return any(step.branches for step in self.steps[:-1])
