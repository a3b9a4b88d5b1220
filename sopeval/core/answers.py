"""Read the answer out of a model's final message, and score it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from sopeval.core.values import Json, as_object, canonical, normalize_name, number, structure, values_equal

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
_QUOTES = "\"'`* \t\r\n"
_MATH = re.compile(r"\$(.+)\$|\\\((.+)\\\)|\\\[(.+)\\\]|\\(?:boxed|text|textbf|texttt|mathrm)\{(.+)\}")
_WRAPPED = re.compile(rf"{_MATH.pattern}|\((.+)\)|\[(.+)\]|\{{(.+)\}}|<(.+)>|«(.+)»|_(.+)_|(.*[^!])!+")
_DEEPEST_WRAPPING = 6
# In threes, or in twos and a three as in India. With points, only where they cannot be decimal points.
_GROUPED = re.compile(
    r"[-+\u2212]?(?:[1-9][0-9]{0,2}(?:[,'\u2019\s][0-9]{3})+|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3})(?:\.[0-9]+)?"
)
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:(?:\.[0-9]{3})+,[0-9]+|(?:\.[0-9]{3}){2,})")
_LIST_MARK = re.compile(r"^\s*(?:[-*•]|[0-9]+[.)])\s+")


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


def is_correct(
    answer: Mapping[str, Json] | None, expected: Mapping[str, Json], types: Mapping[str, str] | None = None
) -> bool:
    """True if the answer has the expected whole value in every field. `types` is `Sop.answer_types`."""
    if answer is None:
        return False
    return all(
        field in answer and matches(answer[field], value, (types or {}).get(field, "text"))
        for field, value in expected.items()
    )


def matches(given: Json, expected: Json, kind: str) -> bool:
    """True if a model's value is the expected one, as a reader of a field of this type would see it."""
    if values_equal(given, expected):
        return True
    if kind in ("list", "set"):
        arrange = Counter if kind == "set" else list
        wanted = [arrange(map(canonical, items)) for items in _lists(expected)]
        return any(arrange(map(canonical, items)) in wanted for items in _lists(given, in_words=True))
    if kind == "number":
        exact = _grouped_number(expected)
        return exact is not None and exact == _grouped_number(_peeled(given, _MATH))
    # Round a figure, brackets or a `!` may change its meaning.
    is_word = isinstance(expected, bool) or (isinstance(expected, str) and expected.strip()[:1].isalpha())
    return kind != "verbatim" and is_word and values_equal(unwrapped(given), expected)


def unwrapped(value: Json) -> Json:
    """Return a label without the brackets, TeX or exclamation marks round it."""
    return _peeled(value, _WRAPPED)


def _peeled(value: Json, wrapper: re.Pattern[str]) -> Json:
    for _ in range(_DEEPEST_WRAPPING):
        if not (
            isinstance(value, str) and (match := wrapper.fullmatch(value.strip(_QUOTES).removesuffix(".")))
        ):
            break
        value = match[match.lastindex or 0].replace("\\_", "_").replace("{,}", ",")
    return value


def _grouped_number(value: Json) -> Decimal | None:
    """Return the number that a value spells, with or without thousands marks."""
    text = value.strip(_QUOTES).removesuffix(".") if isinstance(value, str) else ""
    if _GROUPED.fullmatch(text):
        return number(re.sub(r"[,'\u2019\s]", "", text))
    if _GROUPED_BY_POINTS.fullmatch(text):
        return number(text.replace(".", "").replace(",", "."))
    return number(text or value)


def _lists(value: Json, in_words: bool = False) -> list[list[Json]]:
    """Return the lists that a value may spell. Text with a comma may be one item or several."""
    listed = structure(value) if isinstance(value, str) else value
    if isinstance(listed, list):
        return [listed]
    if values_equal(value, None):
        return [[]]
    if not isinstance(value, str):
        return [[value]]
    text = value.strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text
    separator = next((each for each in ("\n", ";", "|", ", ") if each in text), ",")
    items = [_LIST_MARK.sub("", item).strip(" ,;") for item in text.split(separator) if item.strip()]
    readings = [items, [text]]
    if in_words and items and (last := re.fullmatch(r"(?:(.+) )?and (.+)", items[-1])):
        readings.append([*items[:-1], *filter(None, last.groups())])
    return readings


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
