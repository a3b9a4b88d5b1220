"""Read a running total out of a reply, by the rules in docs/horizon.md."""

import re
import unicodedata
from dataclasses import dataclass

from sopeval.core.answers import without_thinking

_TAGGED = re.compile(r"<answer>([^<]*)</answer>", re.IGNORECASE)
# Fifteen digits are far beyond any true sum, and still exact as a float.
_INTEGER = re.compile(r"[-+]?(?:[0-9]{1,15}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,4})")
_DASHES = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}", "-"))


@dataclass(frozen=True)
class Reading:
    total: int | None
    """None is a format failure."""
    oddity: str | None = None


def read_total(reply: str) -> Reading:
    """The first tagged answer counts, as in the study that set the task."""
    totals = [_integer(body) for body in _TAGGED.findall(without_thinking(reply))]
    if not totals:
        return Reading(None, "no_answer_tag")
    if totals[0] is None:
        return Reading(None, "not_an_integer")
    return Reading(totals[0], "several_answers" if len(set(totals)) > 1 else None)


def _integer(body: str) -> int | None:
    text = unicodedata.normalize("NFKC", body).translate(_DASHES).strip()
    return int(text.replace(",", "")) if _INTEGER.fullmatch(text) else None
