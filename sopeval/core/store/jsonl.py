"""Turn a record into a line of JSON that every reader takes, whatever a model or a tool put in it."""

import math
from contextlib import suppress

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from sopeval.core.values import Json

_DEEPEST = 64  # pydantic reads 200 levels, and our own walks of a value recurse too
_LARGEST_INT_BITS = 4096  # Python converts no integer of over 4,300 digits


def to_line(record: BaseModel | dict[str, Json]) -> bytes:
    """Return a record as JSON, with a stand-in for each value that could not be written or read back."""
    with suppress(ValueError, RecursionError):
        line = to_json(record)
        from_json(line, allow_inf_nan=False)
        return line
    return to_json(_storable(record, 0))


def _storable(value: Json, depth: int) -> Json:
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return None
        case int() if value.bit_length() > _LARGEST_INT_BITS:
            return "[an integer too long to store]"
        case None | int() | float():
            return value
        case _ if depth >= _DEEPEST:
            return "[nested too deeply to store]"
        case BaseModel():
            return value.model_copy(update={name: _storable(item, depth + 1) for name, item in value})
        case dict():
            return {_storable(str(name), depth): _storable(item, depth + 1) for name, item in value.items()}
        case list() | tuple():
            return [_storable(item, depth + 1) for item in value]
    return _storable(str(value), depth)
