"""Compare names and values, in the same way for answers, Next lines and tool arguments."""

import ast
import json
import re
import unicodedata
import warnings
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias

from pydantic_core import from_json

Json: TypeAlias = Any

# A leading zero marks a code such as a zip, which is text and not a number.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_JOINER = re.compile(r"(?<=\w)[-_]+(?=\w)")
_SYNONYMS = {"yes": "true", "no": "false", "none": "null"}
_LONGEST_LITERAL = 100_000
_LONGEST_SHOWN = 60
_as_json = json.JSONEncoder(ensure_ascii=False).encode


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return a name in snake case, so that `Final Status` and `final_status` are one name."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def number(value: Json) -> Decimal | None:
    """Return the number that a value spells, or None."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def canonical(value: Json) -> object:
    """Return a hashable form in which two spellings of one value are equal."""
    if isinstance(value, str):
        return _canonical_text(value)
    if isinstance(value, list | tuple):
        return tuple(canonical(item) for item in value)
    if isinstance(value, dict):
        return frozenset((normalize_name(str(name)), canonical(item)) for name, item in value.items())
    return _canonical_text(to_text(value) if isinstance(value, int) else json.dumps(value, default=str))


@lru_cache(maxsize=16384)
def _canonical_text(text: str) -> object:
    text = unicodedata.normalize("NFKC", text).strip()
    if text[:1] in ("[", "{") and (nested := structure(text)) is not None:
        return canonical(nested)
    text = text.removesuffix(".").strip("\"'`*“”‘’ \t\r\n").removesuffix(".")  # noqa: RUF001
    if (exact := number(text)) is not None:
        return exact
    words = " ".join(_JOINER.sub(" ", text.casefold()).split())
    return _SYNONYMS.get(words, words)


def values_equal(a: Json, b: Json) -> bool:
    """True if two whole values are equal, apart from case, quoting, and `_` or `-` for a space."""
    return (type(a) is type(b) is str and a == b) or canonical(a) == canonical(b)


def structure(text: str) -> list[Json] | dict[str, Json] | None:
    """Return the list or object that a text spells, as JSON or in Python's style, or None."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        if len(text) > _LONGEST_LITERAL:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # about odd escapes in the text
                value = from_json(json.dumps(ast.literal_eval(text.strip())), allow_inf_nan=False)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None
    return value if isinstance(value, list | dict) else None


def as_object(value: Json) -> dict[str, Json] | None:
    """Return a value as an object, or None. Text that spells one counts, as it looks the same to a model."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = structure(value)
    return value if isinstance(value, dict) else None


def short(value: Json) -> str:
    """Return a value as text that fits in a sentence."""
    text = " ".join(to_text(value).splitlines()) or '""'
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def to_text(value: Json) -> str:
    """Return a value as a model sees it: text as it is, anything else as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):  # these two are most values, and the encoder is slow to start
        return "true" if value else "false"
    return str(value) if type(value) is int else _as_json(value)
