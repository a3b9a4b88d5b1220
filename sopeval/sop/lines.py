"""Read Markdown as numbered lines and bullets, apart from what is fenced or commented out."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block

from sopeval.sop.model import Line

LABEL = re.compile(r"\s*\*\*([A-Za-z ]+?)(?::\*\*|\*\*:)(.*)")
# Markdown's bullets, then those that a word processor leaves in pasted text.
BULLET = re.compile(
    r"\s*(?:(?:[-*+]|[0-9]+[.)])\s|[•◦▪▫‣⁃·○●■□➢➤►\uf0a7\uf0b7\uf0d8]"  # noqa: RUF001
    r"|[o§\u2013\u2014]\t|[\u2013\u2014] (?=`|\*\*|If |Otherwise))\s*(.*)"
)
_COMMENT = re.compile(r"(`[^`\n]*`)|<!--.*?-->", re.DOTALL)
_OPEN_COMMENT = re.compile(r"(`[^`]*`)|<!--.*?(?:-->|$)")
HEADING = re.compile(r"#{1,6}\s")


def markdown_lines(raw: Sequence[str], start: int = 1, *, recorded: bool = False) -> list[Line]:
    """Number the lines, and mark as quoted those in a code fence or an HTML comment."""
    tokens = _markdown().parse("\n".join(text.replace("\r", " ") for text in raw))
    spans = [
        (token.type, token.map) for token in tokens if token.map and token.type in ("fence", "html_block")
    ]
    quoted = {index for _, span in spans for index in range(*span)}
    fenced = {index for kind, span in spans if kind == "fence" for index in range(*span)}
    # Markdown knows only comments that start a line, but a writer may open one anywhere.
    text = "\n".join("" if index in fenced else each for index, each in enumerate(raw))
    end = 0 if recorded else text.rfind("-->") + len("-->")
    marked = _COMMENT.sub(lambda found: found[1] or "\0" + "\n\0" * found[0].count("\n"), text[:end])
    shown = (marked + text[end:]).split("\n")
    return [
        Line(
            start + index,
            each.rstrip(),
            index in quoted or shown[index].startswith("\0"),
            shown[index].replace("\0", "").rstrip() if "\0" in shown[index] else None,
        )
        for index, each in enumerate(raw)
    ]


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


def heading_level(line: Line) -> int:
    """Return the number of a heading's `#` marks, or 0 for any other line."""
    return len(line.text.split()[0]) if not line.quoted and HEADING.match(line.text) else 0


def without_comments(lines: list[Line]) -> list[Line]:
    """Return the lines as a model is to see them, so that it cannot follow what is commented out."""
    kept = (line for line in lines if line.uncommented != "")
    return [line if line.uncommented is None else Line(line.number, line.uncommented) for line in kept]


def bullets(section: Sequence[Line]) -> list[Line]:
    """Return the bullets and paragraphs of a section that is no step, each on one line."""
    blanked = [Line(line.number, "") if HEADING.match(line.text) else line for line in section]
    return [item for _, item in labelled_items("", blanked)]


def labelled_items(label: str, block: list[Line]) -> Iterator[tuple[str, Line]]:
    """Return a block's bullets and paragraphs, each on one line and with its label."""
    items: list[tuple[str, Line]] = []
    continues = False
    for line in block:
        if line.quoted or not line.text:
            continues = False
        elif match := LABEL.match(line.text):
            if continues := bool(match[2].strip()):
                items.append((label, Line(line.number, match[2])))
        elif match := BULLET.match(line.text):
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
    for name, item in items:
        text = _OPEN_COMMENT.sub(r"\1", item.text) if "<!--" in item.text else item.text
        yield name, Line(item.number, " ".join(text.split()))
