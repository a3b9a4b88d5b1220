"""Tell whether a lookup and a later call are about one record, by their arguments and its result."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from sopeval.core.records import ToolCall
from sopeval.core.results import payload
from sopeval.core.values import Json, as_object, normalize_name, number, short
from sopeval.sop.judging.arguments import (
    id_noun,
    id_text,
    is_descriptive,
    key_text,
    kind_of,
    looks_like_id,
    tool_noun,
)


class Key(NamedTuple):
    """A value that may say which record a call is about."""

    name: str
    kind: str
    """What it identifies, as `order` for `order_id`. It is empty where a name such as `id` does not say."""
    text: str
    is_id: bool


class Link(IntEnum):
    """How a lookup stands to a call, from the weakest claim to be what it rests on."""

    OTHER = 0
    UNSURE = 1
    NO_SIGN = 2
    BY_RESULT = 3
    BY_ARGUMENT = 4


def keys_of(value: Json, noun: str, name: str = "") -> Iterator[Key]:
    """Yield the keys at any depth. A bare `id` is of the field that it stands in, or else of the `noun`."""
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, noun, name)
    elif (fields := as_object(value)) is not None:
        for inner, item in fields.items():
            if isinstance(item, dict):  # as in {"payments": {"p1": {...}}}
                yield from keys_of([*filter(looks_like_id, item)], noun, f"{inner}_id")
            if not is_descriptive(inner, item):
                yield from keys_of(item, noun, f"{kind_of(name)}_id" if name and inner == "id" else inner)
    elif not isinstance(value, bool) and (text := id_text(value)):
        yield Key(
            normalize_name(name),
            kind_of(name) or noun,
            key_text(name, value) or text,
            id_noun(name) is not None,
        )


class Lookup:
    """What a call was asked about, and the ids that its result gives."""

    def __init__(self, call: ToolCall, result: Json) -> None:
        self.noun, value = tool_noun(call.name), payload(result)
        asked = list(keys_of(call.arguments, self.noun))
        # A `request_id` names the call itself, unless requests are what the tool is about.
        is_of_requests = "request" in call.name.casefold() or not asked[1:]
        self.asked = [key for key in asked if is_of_requests or key.name != "request_id"]
        self.returned = list(keys_of(value, self.noun, "" if isinstance(value, dict) else "id"))
        top = {normalize_name(name) for name in value} if isinstance(value, dict) else ()
        texts = {key.text for key in self.asked}
        # The result may name the record itself, as `order_id` where the argument was `id` or absent.
        own = (key for key in self.returned if key.is_id and key.name in top)
        self.keys = [*self.asked, *(k for k in own if k.text in texts or (k.kind and k.kind == self.noun))]

    def link(self, call: list[Key]) -> tuple[Link, set[str], str]:
        """Return how it stands to a call, the call's values that link them, and words for a difference."""
        by_argument = [ours for ours in call if any(_is_match(ours, theirs) for theirs in self.keys)]
        by_result = [o for o in call if o.is_id and any(_is_match(o, theirs) for theirs in self.returned)]
        linked = by_argument or by_result
        # Where the result gives the record's own id, the arguments were only terms to search by.
        is_found = any(
            k.kind == self.noun and not any(_is_match(k, a) for a in self.asked) for k in by_result
        )
        link = Link.BY_ARGUMENT if by_argument or is_found else Link.BY_RESULT if by_result else Link.NO_SIGN
        words = ""
        for theirs in (key for key in self.keys if key.is_id or not is_found):
            texts = {key.text for key in self.keys if key.name == theirs.name}
            namesakes = [ours for ours in call if ours.name == theirs.name and ours.kind == theirs.kind]
            kin = namesakes or [ours for ours in call if _are_kin(ours, theirs)]
            if not kin or any(ours.text in texts or (not namesakes and ours in by_argument) for ours in kin):
                continue
            given = f"was called with {theirs.name} {short(theirs.text)}"
            if namesakes:
                return Link.OTHER, set(), f"{given}, not {short(kin[0].text)}"
            if not by_result or (theirs.kind and kin[0].kind):
                link, words = Link.UNSURE, f"{given}, and may be about another record"
        names = {ours.name: ours.text for ours in call if ours.is_id and link is Link.NO_SIGN}
        if other := next((key for key in self.returned if key.name in names), None):
            link, words = (
                Link.UNSURE,
                f"returned {other.name} {short(other.text)}, not {short(names[other.name])}",
            )
        return link, {key.text for key in linked}, words


def _is_match(ours: Key, theirs: Key) -> bool:
    """True for one value under names that can mean one thing. A number alone says too little."""
    return ours.text == theirs.text and (
        number(ours.text) is None or ours.name == theirs.name or _are_kin(ours, theirs)
    )


def _are_kin(one: Key, other: Key) -> bool:
    """True for names such as `host` and `hostname`, `account_id` and `from_account`, or `id` and any id."""
    if one.kind and other.kind:
        return f"_{one.kind}".endswith(f"_{other.kind}") or f"_{other.kind}".endswith(f"_{one.kind}")
    return all(key.is_id or looks_like_id(key.text) for key in (one, other))
