"""Pick names and tool calls out of a step's sentences."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sopeval.sop.model import Step

_NAME = re.compile(r"`([A-Za-z_][\w-]*)`|(?<![\w`<@./-])([A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+)(?![\w`>@-])")
_CALL = re.compile(
    r"(?:\b(?:call|invoke)s? (?:the )?(?:tool )?|(?P<chained>\bthen ))"
    r"`(?P<tool>[A-Za-z_][\w-]*)(?:\((?P<listed>[^`]*)\))?`",
    re.IGNORECASE,
)
_NEGATIVE = re.compile(r"\b(?:not|never|no)\b", re.IGNORECASE)
_CLAUSE_END = re.compile(
    r"[;:]|\b(?:then|because|even|if|unless|to get|to find|and (?:set|report|record|use))\b"
)


@dataclass(frozen=True)
class Mention:
    """An order to call a tool."""

    tool: str
    line: int
    arguments: list[str]
    """Names that can only be meant as arguments: in brackets after the tool, or before `=`."""
    passed: list[str]
    """Names after `with`, which may be arguments or the values to give them."""


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+(?=[A-Z])", text)


def names(text: str) -> list[str]:
    """Words that are in backticks or snake case, and so are not English."""
    return [ticked or bare for ticked, bare in _NAME.findall(text)]


def mentions(step: Step) -> Iterator[Mention]:
    for item in step.prose:
        for sentence in sentences(item.text):
            calls = list(_CALL.finditer(sentence))
            while calls and calls[0]["chained"]:  # "then `x`" is a call only after another
                del calls[0]
            for call, following in zip(calls, [*calls[1:], None], strict=False):
                if _NEGATIVE.search(sentence[: calls[0].start()].rpartition(",")[2]):
                    continue
                rest = sentence[call.end() : following.start() if following else None]
                clause = _CLAUSE_END.split(rest)[0] if re.match(r",? with ", rest) else ""
                listed = re.findall(r"(?:^|,)\s*([A-Za-z_]\w*)\s*(?=[=,]|$)", call["listed"] or "")
                assigned = re.findall(r"([A-Za-z_]\w*)`? ?=(?!=)", clause)
                # A value in backticks that follows a name, as in: with status `on_hold`.
                clause = re.sub(r"(?:(?<=\w)(?<!with)(?<!and)(?<!the)|=) ?`[^`]*`", "", clause)
                yield Mention(call["tool"], item.number, [*listed, *assigned], names(clause))
