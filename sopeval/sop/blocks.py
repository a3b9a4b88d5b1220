"""Parse the labelled blocks inside a step: Tools, Expected Output and Next."""

import re
from collections.abc import Iterator
from typing import cast

from sopeval.sop.model import Branch, Condition, Kind, Line, Operator, Output, Step, ToolUse
from sopeval.values import number

_LABEL = re.compile(r"\s*\*\*([A-Za-z ]+?)(?::\*\*|\*\*:)(.*)")
_BULLET = re.compile(r"\s*(?:[-*+]|[0-9]+[.)])\s+(.*)")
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


def parse_step(position: int, title: str, heading_line: int, lines: list[Line]) -> Step:
    items = list(_items(lines))

    def under(label: str) -> list[Line]:
        return [item for name, item in items if name == label]

    return Step(
        number=position,
        title=title,
        body="\n".join(line.text for line in lines).rstrip(),
        tools=tuple(
            ToolUse(name, bool(optional), item.number)
            for item in under("tools")
            for name, optional in _TOOL.findall(item.text)
        ),
        outputs=tuple(output for item in under("expected output") if (output := _output(item))),
        branches=tuple(_branch(item) for item in under("next")),
        line=heading_line,
        prose=tuple(item for label, item in items if not _is_markup(label, item)),
    )


def _is_markup(label: str, item: Line) -> bool:
    return label in ("tools", "next") or (label == "expected output" and _output(item) is not None)


def _items(lines: list[Line]) -> Iterator[tuple[str, Line]]:
    """Each bullet or inline value with the label that it stands under, wrapped lines joined."""
    items: list[tuple[str, Line]] = []
    label, continues = "", False
    for line in lines:
        if line.quoted or not line.text:
            continues = False
        elif line.text.startswith(("# ", "## ")):
            break  # a section after the last step
        elif match := _LABEL.match(line.text):
            label = match[1].casefold()
            if continues := bool(match[2].strip()):
                items.append((label, Line(line.number, match[2])))
        elif match := _BULLET.match(line.text):
            items.append((label, Line(line.number, match[1])))
            continues = True
        elif continues:
            last = items[-1][1]
            items[-1] = (label, Line(last.number, f"{last.text} {line.text}"))
        else:
            if items and items[-1][0] == label:
                label = ""  # a paragraph after a block ends it
            items.append((label, line))
            continues = True
    return ((name, Line(item.number, " ".join(item.text.split()))) for name, item in items)


def _output(item: Line) -> Output | None:
    """A declared output, or None for free prose, which is legal and unchecked."""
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
    if not (match := _BRANCH.fullmatch(item.text.removesuffix("."))):
        raise SopSyntaxError(
            item.number,
            "cannot read this Next line. Write it like: If `status` is `unpaid`, go to step 4; "
            "or: If `score` is at least `70`, finish with `decision` = `reject`",
        )
    conditions = tuple(
        Condition(name, cast(Operator, operator.casefold()), quoted or bare)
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
