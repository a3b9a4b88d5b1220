"""Text in any encoding that a Windows program or a spreadsheet writes."""

import codecs
import json
import re
import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from sopeval.core.errors import UsageError
from sopeval.core.values import Json

MEGABYTE = 1024 * 1024
_CONFLICT = re.compile(r"^(?:<{7}|>{7})(?: |$)", re.MULTILINE)


def read_text(path: Path, limit: int) -> str:
    """The file's text with `\\n` line ends. A file of more than `limit` bytes is refused unread."""
    try:
        if (size := path.stat().st_size) > limit:
            raise UsageError(
                f"{path} is {size / MEGABYTE:.1f} MB, over the limit of {limit / MEGABYTE:g} MB. "
                "Check that it is the right file, or split it."
            )
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise UsageError(f"{path}, line {line}: a merge-conflict marker. Resolve the conflict and save.")
    return text


def encoding_of(start: bytes) -> str | None:
    """The Unicode encoding that a file's first bytes prove, or None for UTF-8 or Windows-1252."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def _decode(data: bytes, path: Path) -> str:
    proven = encoding_of(data)
    for encoding in [proven] if proven else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
    raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


M = TypeVar("M", bound=BaseModel)


def read_toml(path: Path, model: type[M]) -> M:
    try:
        return check(tomllib.loads(read_text(path, MEGABYTE)), model, path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def read_json(path: Path) -> Json:
    try:
        return json.loads(read_text(path, 16 * MEGABYTE))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def check(settings: Json, model: type[M], source: Path | str) -> M:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise UsageError(f"{source}: {first_problem(error)}.") from None


def first_problem(error: ValidationError) -> str:
    """One problem in a few words, without the rejected value, which could be long or secret."""
    # A misspelt setting is also a missing one, and its spelling is what to mend.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"`{place}` is missing"
    if problem["type"] == "extra_forbidden":
        return f"`{place}` is not a known setting"
    message = problem["msg"].removeprefix("Value error, ")
    return f"`{place}`: {message}" if place else message
