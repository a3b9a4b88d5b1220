"""Read the answer out of a model's final message, and score it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sopeval.core.values import Json, as_object, canonical, normalize_name, structure, values_equal

Answer = dict[str, Json]

# Ours, then those that SOP-Bench's SOPs ask for. A tag named after an answer field also counts.
_WRAPPERS = ("final_answer", "final_output", "final_response", "final_decision")
# What a model calls the answer when there is only one field.
GENERIC_NAMES = ("answer", "decision", "final_answer", "final_decision")
_TAG = re.compile(r"<(/?)([A-Za-z][\w -]{0,63})>")
_THINK_END = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_THINK_START = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_FENCE = re.compile(r"^```(?:[a-zA-Z]*\n)?|```$")
_PAIR = re.compile(r"""(?:^|[{,\n<])[ \t*-]{0,16}["'`]?([A-Za-z][\w -]{0,63}?)["'`*]{0,3}[ ]?:""")
_PLACEHOLDERS = ("", "...", "\N{HORIZONTAL ELLIPSIS}")


def read_answer(message: str, fields: Sequence[str]) -> Answer | None:
    """Return the answer that a message gives in tags, or None unless it gives every field."""
    answer = gather(_mentions(without_thinking(message), fields))
    return answer if len(answer) == len(fields) else None


def gather(mentions: Iterable[tuple[str, Json]]) -> Answer:
    """Return each field's value. Conflicting values become a list, which matches no label."""
    found: dict[str, dict[object, Json]] = {}
    for field, value in mentions:
        if not (isinstance(value, str) and value.strip() in _PLACEHOLDERS):
            found.setdefault(field, {}).setdefault(canonical(value), value)
    values = {field: list(distinct.values()) for field, distinct in found.items()}
    return {field: given[0] if len(given) == 1 else given for field, given in values.items()}


def pick_fields(given: Mapping[str, Json], fields: Sequence[str]) -> Answer:
    """Return the answer fields that `given` fills, under their declared names."""
    by_key = {normalize_name(name): value for name, value in given.items()}
    return {field: by_key[normalize_name(field)] for field in fields if normalize_name(field) in by_key}


def is_correct(answer: Mapping[str, Json] | None, expected: Mapping[str, Json]) -> bool:
    """True if the answer has the expected whole value in every field."""
    if answer is None:
        return False
    return all(field in answer and values_equal(answer[field], value) for field, value in expected.items())


def without_thinking(message: str) -> str:
    """Return what follows the last think block. An unclosed block runs to the end."""
    return _THINK_START.split(_THINK_END.split(message)[-1])[0]


def _mentions(message: str, fields: Sequence[str]) -> Iterator[tuple[str, Json]]:
    by_tag = {normalize_name(field): field for field in fields}
    generic = dict.fromkeys(GENERIC_NAMES, fields[0]) if len(fields) == 1 else {}
    is_given, other_objects = False, []
    for tag, body in _innermost_blocks(message, {*_WRAPPERS, *by_tag}):
        body = _FENCE.sub("", body.strip()).strip()
        pairs = [(normalize_name(name), value) for name, value in _pairs(body)]
        # As in `submit_answer`, other keys beside the field's own are not read.
        names = by_tag if any(name in by_tag for name, _ in pairs) else generic
        if named := [(names[name], value) for name, value in pairs if name in names]:
            yield from named
        elif tag in by_tag:
            yield by_tag[tag], body
        elif generic and as_object(body) is not None:
            other_objects.append((fields[0], body))
            continue
        elif generic:
            yield fields[0], body
        is_given |= body not in _PLACEHOLDERS
    # An object without the field is a report, and no second answer. Alone, it may be the value itself.
    if not is_given:
        yield from other_objects


def _innermost_blocks(message: str, tags: set[str]) -> Iterator[tuple[str, str]]:
    opened: tuple[str, int] | None = None
    for match in _TAG.finditer(message):
        tag = normalize_name(match[2])
        if tag not in tags:
            continue
        if opened and opened[0] == tag and match[1]:
            yield tag, message[opened[1] : match.start()]
        opened = None if match[1] else (tag, match.end())


def _pairs(body: str) -> list[tuple[str, Json]]:
    """Return an object's names and values, from JSON or the loose style of SOP-Bench's samples."""
    if isinstance(strict := structure(body), dict):
        try:  # again, to see a name that stands twice
            return [(name, _plain(value)) for name, value in json.loads(body, object_pairs_hook=tuple)]
        except ValueError:
            return list(strict.items())
    starts = list(_PAIR.finditer(body))
    # Free text before the first name may qualify it ("Not, as I thought, decision: approve").
    if not starts or body[: starts[0].start()].strip("{ \t\r\n"):
        return []
    ends = [match.start() for match in starts[1:]] + [len(body)]
    return [
        (match[1], body[match.end() : end].strip(" \t\r\n,{}>*").strip("\"'"))
        for match, end in zip(starts, ends, strict=True)
    ]


def _plain(value: Json) -> Json:
    if isinstance(value, tuple):
        return {name: _plain(item) for name, item in value}
    return [_plain(item) for item in value] if isinstance(value, list) else value
