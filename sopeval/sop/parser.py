"""Parse an SOP file into its front matter, preamble and steps."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import cast

import yaml
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE, read_text
from sopeval.core.values import normalize_name, number
from sopeval.sop.conditions import Comparison, Operator
from sopeval.sop.model import Branch, Kind, Line, Output, Sop, Step, ToolUse

LARGEST_SOP = 2 * MEGABYTE
_STEP_HEADING = re.compile(r"###\s+(?:step\s+)?([0-9]{1,6})\s*[:.)](?![0-9])(.*)", re.IGNORECASE)
# As people write it elsewhere: at any level, in bold or bare. Read only in a file with none of the above.
_LOOSE_HEADING = re.compile(
    r"(?:#{1,6}\s+)?(?:\*\*)?step\s+([0-9]{1,6})\s*(?:[:.)\u2013\u2014-](?![0-9])|$)(?:\*\*)?(.*?)(?:\*\*)?$",
    re.IGNORECASE,
)
LABEL = re.compile(r"\s*\*\*([A-Za-z ]+?)(?::\*\*|\*\*:)(.*)")
_BULLET = re.compile(r"\s*(?:[-*+]|[0-9]+[.)])\s+(.*)")

# The grammar of tools, outputs and Next lines.
_TOOL = re.compile(r"`([^`]+)`(\s*\(optional\))?", re.IGNORECASE)
_OUTPUT = re.compile(r"`([^`]+)`\s*\(((?:[^()]|\([^()]*\))*)\)\s*:?(.*)")
_SOURCE = re.compile(r"from\s+`([^`]+)`", re.IGNORECASE)
_VALUE = r"(?:`([^`]*)`|([^\s,`]+))"
_TEST = rf"`([^`]+)` (is not|is below|is above|is at least|is at most|is) {_VALUE}"
_SETTING = rf"`([^`]+)` ?= ?{_VALUE}"
_BRANCH = re.compile(
    rf"(?:if (?P<tests>{_TEST}(?: and {_TEST})*),? (?:then )?|otherwise,? )?"
    rf"(?:go to step (?P<target>[0-9]{{1,6}})"
    rf"|finish(?: with (?P<settings>{_SETTING}(?:(?:,| and|, and) {_SETTING})*))?)",
    re.IGNORECASE,
)
_PLAIN_KINDS = ("text", "number", "yes/no", "list")


class SopSyntaxError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line = line
        self.problem = problem


class UnreadableSop(UsageError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}.")
        self.path, self.line, self.problem = path, line, problem

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.path, self.line, self.problem)


def read_sop(path: Path) -> Sop:
    return parse_sop(read_text(path, LARGEST_SOP), path)


def parse_sop(text: str, path: Path) -> Sop:
    """Parse a whole SOP. `path` is for messages, and names an SOP that has no front matter."""
    try:
        front, lines = _front_matter(text.split("\n"))
        preamble, written = _split(lines, _STEP_HEADING)
        if not written:
            preamble, written = _split(lines, _LOOSE_HEADING)
        elif written[0].number > 1:
            _refuse_stray_heading(lines, written[0])
        _refuse_unclosed_quote(lines)
        if not written:
            raise SopSyntaxError(1, "no steps found. Start each with a heading such as `### 1. Check stock`")
        sop = Sop(
            name=front.get("name") or path.name.removesuffix(".md").removesuffix(".sop"),
            version=_version(front.get("version", "1")),
            preamble=preamble,
            steps=tuple(_by_position(written)),
        )
        _check_branches(sop)
    except SopSyntaxError as error:
        raise UnreadableSop(path, error.line, error.problem) from None
    return sop


def steps_in(text: str) -> list[Step]:
    """Return the steps that any text quotes, numbered as their headings are."""
    return _split(markdown_lines(text.split("\n")), _STEP_HEADING)[1]


def markdown_lines(raw: Sequence[str], start: int = 1) -> list[Line]:
    """Number the lines, and mark as quoted those in a code fence or an HTML comment."""
    tokens = _markdown().parse("\n".join(text.replace("\r", " ") for text in raw))
    spans = (token.map for token in tokens if token.map and token.type in ("fence", "html_block"))
    quoted = {index for span in spans for index in range(*span)}
    return [Line(start + index, text.rstrip(), index in quoted) for index, text in enumerate(raw)]


@cache
def _markdown() -> MarkdownIt:
    """Return a parser of only fences and comments, so that an indent or a tag hides nothing."""

    def comment(state: StateBlock, line: int, end: int, silent: bool) -> bool:
        is_comment = state.src.startswith("<!--", state.bMarks[line] + state.tShift[line])
        return is_comment and html_block(state, line, end, silent)

    markdown = MarkdownIt("zero", {"html": True}).enable(["fence", "html_block"])
    markdown.block.ruler.at("html_block", comment, {"alt": ["paragraph"]})
    markdown.core.ruler.enableOnly(["block"])
    return markdown


def split_blocks(body: Sequence[Line]) -> list[tuple[str, list[Line]]]:
    """Split a step's body at each label, such as `**Tools:**`. The opening prose has an empty label."""
    blocks: list[tuple[str, list[Line]]] = [("", [])]
    for line in body:
        if not line.quoted and line.text.startswith(("# ", "## ")):
            break  # a section after the step
        if not line.quoted and (match := LABEL.match(line.text)):
            blocks.append((match[1].casefold(), []))
        blocks[-1][1].append(line)
    return blocks


def _front_matter(raw: list[str]) -> tuple[dict[str, str], list[Line]]:
    first = next((i for i, text in enumerate(raw) if text.strip()), 0)
    if raw[first].strip() != "---":
        return {}, markdown_lines(raw)
    end = next((i for i in range(first + 1, len(raw)) if raw[i].strip() == "---"), None)
    if end is None:
        raise SopSyntaxError(first + 1, "the front matter is not closed. End it with a line of `---`")
    try:
        front = yaml.load("\n".join(raw[first + 1 : end]), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError):
        front = None
    if not isinstance(front, dict):
        raise SopSyntaxError(first + 2, "the front matter is not valid YAML. Write `name: value` lines")
    fields = {name: value for name, value in front.items() if isinstance(value, str)}
    return fields, markdown_lines(raw[end + 1 :], start=end + 2)


def _version(written: str) -> int:
    if not (match := re.fullmatch(r"v?([0-9]{1,9})(\.[0-9.]*)?", written)):
        raise SopSyntaxError(2, f"the version is {written!r}. Use a whole number")
    return int(match[1])


def _split(lines: list[Line], heading: re.Pattern[str]) -> tuple[str, list[Step]]:
    """Return the text before the first step, and the steps as they are numbered there."""
    headings = [
        (index, match)
        for index, line in enumerate(lines)
        if not line.quoted and (match := heading.match(line.text))
    ]
    bounds = [index for index, _ in headings] + [len(lines)]
    steps = [
        _step(int(match[1]), match[2].strip(), lines[index].number, lines[index + 1 : end])
        for (index, match), end in zip(headings, bounds[1:], strict=True)
    ]
    return "\n".join(line.text for line in lines[: bounds[0]]).strip(), steps


def _refuse_stray_heading(lines: list[Line], first: Step) -> None:
    """Refuse a step headed unlike the rest: it would pass for preamble, with no tools expected."""
    for line in lines:
        if line.number < first.line and not line.quoted and _LOOSE_HEADING.match(line.text):
            raise SopSyntaxError(line.number, "this step's heading is unlike the others. Start it with `###`")


def _refuse_unclosed_quote(lines: list[Line]) -> None:
    """Refuse a fence or comment that runs to the end of the file and so hides steps or blocks."""
    tail = list(takewhile(lambda line: line.quoted, (line for line in reversed(lines) if line.text)))
    hides = any(_STEP_HEADING.match(line.text) or LABEL.match(line.text) for line in tail)
    if hides and markdown_lines([*(line.text for line in reversed(tail)), "end"])[-1].quoted:
        raise SopSyntaxError(tail[-1].number, "this code fence or comment is never closed. Close it")


def _by_position(written: list[Step]) -> Iterator[Step]:
    """Yield the steps numbered by position. With a jump in the SOP, a stray number is refused."""
    has_jumps = any(branch.go_to for step in written for branch in step.branches)
    for position, step in enumerate(written, 1):
        if has_jumps and step.number != position:
            raise SopSyntaxError(step.line, f"step {position} is numbered {step.number}. Renumber the steps")
        yield replace(step, number=position)


def _check_branches(sop: Sop) -> None:
    answers = {normalize_name(name) for name in sop.answer_fields}
    for step in sop.steps:
        for branch in step.branches:
            if branch.go_to is not None and not step.number < branch.go_to <= len(sop.steps):
                raise SopSyntaxError(
                    branch.line,
                    f"step {step.number} of {len(sop.steps)} cannot go to step {branch.go_to}. "
                    "Jump only to a later step",
                )
            for name, _ in branch.finish_with:
                if normalize_name(name) not in answers:
                    raise SopSyntaxError(
                        branch.line,
                        f"`{name}` is not an answer field. Declare it as an output marked `answer`",
                    )


def _step(position: int, title: str, heading_line: int, lines: list[Line]) -> Step:
    items = [item for label, block in split_blocks(lines) for item in _items(label, block)]

    def under(label: str) -> list[Line]:
        return [item for name, item in items if name == label]

    outputs = {item: output for item in under("expected output") if (output := _output(item))}
    return Step(
        number=position,
        title=title,
        body="\n".join(line.text for line in lines).rstrip(),
        tools=tuple(
            ToolUse(name, bool(optional), item.number)
            for item in under("tools")
            for name, optional in _TOOL.findall(item.text)
        ),
        outputs=tuple(outputs.values()),
        branches=tuple(_branch(item) for item in under("next")),
        line=heading_line,
        prose=tuple(item for label, item in items if label not in ("tools", "next") and item not in outputs),
    )


def _items(label: str, block: list[Line]) -> Iterator[tuple[str, Line]]:
    """Return a block's bullets and paragraphs, each on one line and with its label."""
    items: list[tuple[str, Line]] = []
    continues = False
    for line in block:
        if line.quoted or not line.text:
            continues = False
        elif match := LABEL.match(line.text):
            if continues := bool(match[2].strip()):
                items.append((label, Line(line.number, match[2])))
        elif match := _BULLET.match(line.text):
            items.append((label, Line(line.number, match[1])))
            continues = True
        elif continues:
            last = items[-1][1]
            items[-1] = (label, Line(last.number, f"{last.text} {line.text}"))
        else:
            if items:
                label = ""  # a paragraph after a block ends it
            items.append((label, line))
            continues = True
    return ((name, Line(item.number, " ".join(item.text.split()))) for name, item in items)


def _output(item: Line) -> Output | None:
    """Parse a declared output. Return None for free prose, which is legal and unchecked."""
    if not (match := _OUTPUT.match(item.text)):
        return None
    kind, *traits = (part.strip() for part in match[2].split(";"))
    labels: tuple[str, ...] = ()
    if kind.casefold().startswith("one of:"):
        labels = tuple(label for part in kind[len("one of:") :].split(",") if (label := part.strip(" `")))
        kind = "one of"
    elif kind.casefold() not in _PLAIN_KINDS:
        if not traits:
            return None
        raise SopSyntaxError(item.number, f"{kind!r} is no type. Use text, number, yes/no, list or `one of:`")
    tool, path, is_answer = None, [], False
    for trait in traits:
        if source := _SOURCE.fullmatch(trait):
            tool, *path = source[1].split(".")
        elif trait.casefold() == "answer":
            is_answer = True
        else:
            raise SopSyntaxError(
                item.number, f"cannot read {trait!r}. After the type, write from `tool` or answer"
            )
    return Output(
        name=match[1],
        kind=cast(Kind, kind.casefold()),
        labels=labels,
        tool=tool,
        result_path=tuple(path),
        is_answer=is_answer,
        description=match[3].strip(),
        line=item.number,
    )


def _branch(item: Line) -> Branch:
    """Parse a Next line."""
    if not (match := _BRANCH.fullmatch(item.text.removesuffix("."))):
        raise SopSyntaxError(
            item.number,
            "cannot read this Next line. Write it like: If `status` is `unpaid`, go to step 4; "
            "or: If `score` is at least `70`, finish with `decision` = `reject`",
        )
    conditions = tuple(
        Comparison(name, cast(Operator, operator.casefold()), quoted or bare)
        for name, operator, quoted, bare in re.findall(_TEST, match["tests"] or "", re.IGNORECASE)
    )
    for test in conditions:
        if test.operator not in ("is", "is not") and number(test.value) is None:
            raise SopSyntaxError(item.number, f"`{test.operator}` needs a number, not {test.value!r}")
    settings = re.findall(_SETTING, match["settings"] or "")
    return Branch(
        conditions=conditions,
        go_to=int(match["target"]) if match["target"] else None,
        finish_with=tuple((name, quoted or bare) for name, quoted, bare in settings),
        line=item.number,
    )
