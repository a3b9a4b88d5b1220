"""Find a call's arguments by name, and compare ids."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from sopeval.core.records import ToolCall
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, as_object, canonical, normalize_name, to_text
from sopeval.sop.conditions import UNKNOWN
from sopeval.sop.executor import typed

_ID_NAME = re.compile(r"(?:^|_)(?:id|uuid|number|num|no|sku|ref)$|(?<=[a-z])(?:Id|ID|Number)$")
# These name one request, and not a record.
_PER_REQUEST = ("request", "trace", "correlation", "idempotency", "page")
_ID_DRESSING = re.compile(r"^\s*#|(?<=[A-Za-z])[-_ ](?=[0-9])")


def arguments_of(call: ToolCall, spec: ToolSpec | None) -> dict[str, Json]:
    """Return a call's arguments by `normalize_name`, with nested ones under their own names.

    The shallowest counts, and one with several values at that depth is UNKNOWN. With a spec, an argument that
    the tool does not take is left out, so that it cannot stand in for one that it does.
    """
    given = call.arguments
    if spec and (schemas := spec.arguments):
        taken = {name: typed(value, schemas[name]) for name, value in given.items() if name in schemas}
        given = given | taken if spec.parameters.get("additionalProperties") else taken
    found = {normalize_name(name): value for name, value in given.items()}
    is_flat = all(type(v) in (int, float, bool) or (type(v) is str and "{" not in v) for v in given.values())
    if is_flat and len(found) == len(given):  # as most are
        return found
    found, level = {}, [given]
    while level:
        here: dict[str, Json] = {}
        inner: list[dict[str, Json]] = []
        for fields in level:
            for name, value in fields.items():
                key = normalize_name(name)
                here[key] = value if key not in here or is_same_id(here[key], value) else UNKNOWN
                if isinstance(value, list):
                    inner += (item for item in value if isinstance(item, dict))
                elif nested := as_object(value):
                    inner.append(nested)
        found, level = here | found, inner
    return found


def id_text(value: Json) -> str | None:
    """Return the text by which ids are compared: `7` is `"7"`, but `1.1` is not `1.10`. None has none."""
    if type(value) is str:
        return value
    if value is None or value is UNKNOWN:
        return None
    if isinstance(value, list):
        return json.dumps(list(map(id_text, value)))
    if isinstance(value, dict):
        return json.dumps({name: id_text(item) for name, item in value.items()}, sort_keys=True)
    return to_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_same_id(one: Json, other: Json) -> bool:
    """True if two values are one id. An absent one equals nothing."""
    return (text := id_text(one)) is not None and text == id_text(other)


def near_id(value: Json) -> object:
    """Return a form that near spellings of an id share, such as `A5`, `a-5` and `#A5`."""
    return canonical(_ID_DRESSING.sub("", value) if isinstance(value, str) else value)


@lru_cache(maxsize=4096)
def id_noun(name: str) -> str | None:
    """Return what an id's name says it identifies: `order` for `order_id`. None if it is no id's name."""
    found = _ID_NAME.search(name) or _ID_NAME.search(name.casefold())
    noun = normalize_name(name[: found.start()]) if found else None
    return None if noun in _PER_REQUEST else noun


def holds_id(container: Json, value: Json) -> bool:
    """True if an id stands anywhere in a value, as a part of it or as a key."""
    text = id_text(value)
    return text is not None and any(text == id_text(part) for part in _leaves(container))


def _leaves(value: Json) -> Iterator[Json]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
