"""Put a reviser's steps into an SOP's file, and leave every other line as it is."""

import re
from itertools import pairwise

from sopeval.core.answers import without_thinking
from sopeval.sop.model import Sop

_HEADING = re.compile(
    r"(?:#{1,6}\s+(?:\*\*)?(?:step\s+)?|(?:\*\*)?step\s+)([0-9]{1,6})\s*[:.)](?![0-9])", re.IGNORECASE
)
_LABEL = re.compile(r"\s*\*\*([A-Za-z ]+?)(?::\*\*|\*\*:)")
_SECTION = re.compile(r"##? ")
_FENCE = re.compile(r"\s*(?:```|~~~)")
_VERSION = re.compile(r"""(\A\s*---\n(?:(?!\n---).)*?\bversion:\s*["']?v?)([0-9]+)""", re.DOTALL)
_BLOCKS = ("constraints", "tools", "expected output", "next")
_OPENING = ""  # the prose between a step's heading and its first block

Blocks = dict[str, list[str]]


class Refused(Exception):
    """Why a revision is not tried. The reviser is told, so it quotes nothing but the revision."""


def spliced(text: str, sop: Sop, reply: str, target: int) -> str:
    """`text` with each block that the reply gives in place of the one of the same step and label.

    Small models garble what they only have to copy, so a block that is left out stays as it was.
    """
    lines = text.split("\n")
    written = _steps_of(reply, target)
    if not any(written.values()):
        raise Refused("The reply has no step. Start it with the step's heading, and then **Constraints:**.")
    if any(_is_empty(blocks["constraints"]) for blocks in written.values() if "constraints" in blocks):
        raise Refused("There is nothing under **Constraints:**. Write each rule there, as a bullet.")
    if strange := [number for number in written if not 0 < number <= len(sop.steps)]:
        raise Refused(f"There is no step {strange[0]}. Rewrite a step, and add none.")
    starts = [step.line for step in sop.steps]  # of each step's body, counted from 0
    after = (i for i in range(starts[-1], len(lines)) if _SECTION.match(lines[i]))
    ends = [*(start - 1 for start in starts[1:]), next(after, len(lines))]
    for number in sorted(written, reverse=True):
        start, end = starts[number - 1], ends[number - 1]
        old = _blocks(lines[start:end])
        if (new := old | written[number]) != old:
            order = [*old, *(label for label in _BLOCKS if label in new and label not in old)]
            if "constraints" not in old:
                order.sort(key=lambda label: label not in (_OPENING, "constraints"))
            if _OPENING in new and _OPENING not in old:
                order.insert(0, _OPENING)
            kept = [label for label in order if not _is_empty(new[label])]
            lines[start:end] = [line for label in kept for line in (*new[label], "")]
    return "\n".join(lines)


def next_version(text: str) -> str:
    return _VERSION.sub(lambda match: f"{match[1]}{int(match[2]) + 1}", text, count=1)


def _steps_of(reply: str, target: int) -> dict[int, Blocks]:
    lines = [line.rstrip() for line in without_thinking(reply).strip().splitlines()]
    fences = [index for index, line in enumerate(lines) if _FENCE.match(line)]
    first = next((i for i, line in enumerate(lines) if _HEADING.match(line) or _LABEL.match(line)), 0)
    if fences and fences[0] < first:  # the steps are quoted, and what is outside is talk about them
        lines = lines[fences[0] + 1 : fences[-1] if len(fences) > 1 else None]
    if not any(_HEADING.match(line) for line in lines) and "".join(lines[:1]).startswith("- "):
        lines.insert(0, "**Constraints:**")  # it went on from the start that it was asked for
    headings = [(index, int(match[1])) for index, line in enumerate(lines) if (match := _HEADING.match(line))]
    if not headings:
        headings = [(index - 1, target) for index, line in enumerate(lines) if _LABEL.match(line)][:1]
    steps = {}
    for (start, number), (end, _) in pairwise([*headings, (len(lines), 0)]):
        end = next((i for i in range(start + 1, end) if lines[i].startswith(("#", "---"))), end)
        blocks = _blocks(lines[start + 1 : end])
        steps[number] = {
            label: _without_talk(b) if label else b
            for label, b in blocks.items()
            if label in (_OPENING, *_BLOCKS)
        }
    return steps


def _blocks(lines: list[str]) -> Blocks:
    blocks: Blocks = {}
    label = _OPENING
    for line in lines:
        if match := _LABEL.match(line):
            label = match[1].casefold()
        blocks.setdefault(label, []).append(line)
    trimmed = {label: "\n".join(block).strip("\n") for label, block in blocks.items()}
    return {label: block.split("\n") for label, block in trimmed.items() if block}


def _without_talk(block: list[str]) -> list[str]:
    """A paragraph after a block's list is the reviser's comment on its work."""
    listed = False
    for index, line in enumerate(block):
        if listed and not block[index - 1] and re.match(r"[^\W\d]", line):
            return block[: index - 1]
        listed = listed or not _is_empty(block[: index + 1])
    return block


def _is_empty(block: list[str]) -> bool:
    """A label with nothing under it takes the block out."""
    return not _LABEL.sub("", "\n".join(block), count=1).strip()
