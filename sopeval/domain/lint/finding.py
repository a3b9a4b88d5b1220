"""A lint finding, and the sources that the rules inspect."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Literal

from sopeval.core.files import MEGABYTE, read_text
from sopeval.core.values import normalize_name
from sopeval.domain.model import Domain
from sopeval.sop.conditions import Comparison, Operand
from sopeval.sop.lines import BULLET, markdown_lines
from sopeval.sop.model import Line, Loop, Output, Sop, Step, ToolUse

Severity = Literal["error", "warning"]
_PARAMETERS = re.compile(r"^#+ *Parameters *$(.*?)(?=^#|\Z)", re.MULTILINE | re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True, order=True)
class Finding:
    file: Path
    line: int
    severity: Severity
    """An error would make a run's figures wrong, so it stops `run`."""
    rule: str
    message: str
    fix: str

    @property
    def place(self) -> str:
        """Return `file:line`, relative to the working directory if the file is inside it."""
        inside = self.file.is_relative_to(Path.cwd())
        return f"{self.file.relative_to(Path.cwd()) if inside else self.file}:{self.line}"


@dataclass(frozen=True)
class Source:
    """A file that findings point into."""

    path: Path
    text: str

    @staticmethod
    def read(path: Path) -> "Source":
        return Source(path, read_text(path, 16 * MEGABYTE))

    def error(self, line: int, rule: str, message: str, fix: str) -> Finding:
        return Finding(self.path, line, "error", rule, message, fix)

    def warning(self, line: int, rule: str, message: str, fix: str) -> Finding:
        return Finding(self.path, line, "warning", rule, message, fix)

    def line_of(self, *trail: str) -> int:
        """Return the line of the last text in `trail`, searching for each after the one before."""
        position = 0
        for text in trail:
            position = max(position, self.text.find(text, position))
        return self.text.count("\n", 0, position) + 1


@dataclass(frozen=True)
class Subject(Source):
    sop: Sop
    domain: Domain | None
    """None for a file on its own, whose tools and tasks are unknown."""

    @cached_property
    def parameters(self) -> list[str]:
        """Return the bold names that start the bullets under Parameters."""
        section = _PARAMETERS.search(self.sop.preamble)
        listed = (
            BULLET.match(line) for line in (section[1] if section else "").split("\n") if line[:1].strip()
        )
        heads = (re.split("[(:]", item[1])[0] for item in listed if item)
        return [name for head in heads for name in re.findall(r"\*\*([^*]+)\*\*", head)]

    @cached_property
    def inputs(self) -> set[str]:
        return set(map(normalize_name, self.domain.config.inputs if self.domain else self.parameters))

    @cached_property
    def first_yield(self) -> dict[str, int]:
        """Return the number of the first step that yields each output, by normalized name."""
        return {
            normalize_name(o.name): step.number for step in reversed(self.sop.steps) for o in step.outputs
        }

    @cached_property
    def loops_by_item(self) -> dict[str, Loop]:
        return {normalize_name(loop.item): loop for loop in self.sop.loops}

    @cached_property
    def lines(self) -> list[Line]:
        return markdown_lines(self.text.split("\n"))

    @property
    def preamble_lines(self) -> list[Line]:
        """Return the lines before the first step."""
        return self.lines[: self.sop.steps[0].line - 1] if self.sop.steps else self.lines

    @cached_property
    def listed_tools(self) -> dict[str, list[tuple[Step, ToolUse]]]:
        """Return the places where a Tools line has each tool."""
        places: dict[str, list[tuple[Step, ToolUse]]] = {}
        for step in self.sop.steps:
            for use in step.tools:
                for name in use.names:
                    places.setdefault(name, []).append((step, use))
        return places

    @cached_property
    def outputs_by_source(self) -> dict[str, Output]:
        """Return the outputs by their normalized names, and by the `tool.field` that each comes from."""
        outputs = self.sop.outputs_by_name
        sourced = ((o, ".".join((o.tool, *(o.result_path or (o.name,))))) for o in outputs.values() if o.tool)
        return {normalize_name(source): output for output, source in sourced} | outputs

    def has_value(self, name: str) -> bool:
        """True if the name is an input, an output or a loop's item."""
        key = normalize_name(name)
        return key in self.inputs or key in self.first_yield or key in self.loops_by_item

    def near_name(
        self, line: int, test: Comparison, word: str, others: Iterable[str] = ()
    ) -> Iterator[Finding]:
        """Report a backticked literal that looks like a misspelt name, or like a tool's field."""
        if Operand(word, "word") not in test.operands:
            return
        fix = instead(word, [*self.inputs, *others], "") if "_" in word else ""
        if "." in word and word.partition(".")[0] in self.listed_tools:
            fix = "Declare that field as an output, and name the output."
        if fix:
            message = f"`{word}` names no value here, so `{test.name}` is compared with that literal text."
            yield self.warning(line, "undefined-value", message, f'{fix} For the text, write "{word}".')

    def is_name(self, operand: Operand) -> bool:
        """True if an operand stands for an input, an output or a loop's item, and is no literal."""
        key = normalize_name(operand.text)
        return operand.kind == "name" or (
            operand.kind == "word" and (key in self.inputs or key in self.loops_by_item)
        )


def instead(name: str, known: Iterable[str], otherwise: str) -> str:
    """Return a fix that suggests the closest known name, or `otherwise` if none is close."""
    by_key = {normalize_name(other): other for other in known}
    nearest = get_close_matches(normalize_name(name), by_key, n=1, cutoff=0.75)
    return f"Write `{by_key[nearest[0]]}`." if nearest else otherwise


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def labels_of(output: Output) -> tuple[str, ...]:
    """Return the values that an output allows, or none if it is open-ended."""
    return ("yes", "no") if output.kind == "yes/no" else output.labels
