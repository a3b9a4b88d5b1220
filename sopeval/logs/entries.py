"""Stream the JSON values of a log file: JSONL or a JSON list, gzipped or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from pydantic_core import from_json

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE
from sopeval.core.values import Json

LARGEST_ENTRY = 64 * MEGABYTE
_TOO_LONG = f"it is over {LARGEST_ENTRY // MEGABYTE} MB"
_BETWEEN_ITEMS = re.compile(r"[\s,\x1a]*")
_OPENS_LIST = re.compile(r"\[\s*(?:[\[{]|null|$)")
_decoder = json.JSONDecoder()


class Unreadable(ValueError):
    """A part of a log that gives no conversation. Its message says why."""


def read_entries(path: Path) -> Iterator[tuple[str, Json]]:
    """Yield the place and value of each line or list item. A bad one's value is an `Unreadable`."""
    with ExitStack() as stack:
        try:
            data: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        try:
            if data.peek(2).startswith(b"\x1f\x8b"):
                data = gzip.GzipFile(fileobj=data)
            yield from _entries(
                io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape"), path
            )
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            yield str(path), Unreadable(f"the rest of the file is damaged ({error})")


def _entries(file: TextIO, path: Path) -> Iterator[tuple[str, Json]]:
    lines, head = iter(partial(file.readline, LARGEST_ENTRY), ""), [file.readline(MEGABYTE)]
    while head[-1].isspace():
        head.append(file.readline(MEGABYTE))
    first = head[-1].strip()
    is_list = bool(_OPENS_LIST.match(first)) and not _is_message_list(first)
    if is_list or first == "{":
        return _items(file, first.removeprefix("[") + head[-1][len(head[-1].rstrip()) :], is_list, path)
    if not head[-1].endswith("\n"):
        head[-1] += file.readline(LARGEST_ENTRY)
    return _lines(chain(head, lines), path)


def _is_message_list(line: str) -> bool:
    """True if a first line opens one conversation of JSONL, and not a list of conversations."""
    try:
        item = _decoder.raw_decode(line[1:].lstrip())[0]
    except (ValueError, RecursionError):
        return bool(re.match(r'\[\s*\{\s*"(role|content)"', line))
    return is_message(item)


def is_message(value: Json) -> bool:
    if not isinstance(value, dict) or any(isinstance(value.get(key), list) for key in ("messages", "input")):
        return False
    has_body = not {"content", "parts", "tool_calls", "call_id"}.isdisjoint(value)
    return has_body and ("role" in value or "type" in value)


def _lines(lines: Iterator[str], path: Path) -> Iterator[tuple[str, Json]]:
    name = f"{path}, line "
    for number, line in enumerate(lines, 1):
        try:
            if len(line) >= LARGEST_ENTRY:
                while not line.endswith("\n"):
                    line = next(lines, "\n")
                raise Unreadable(_TOO_LONG)
            value = _parsed(line)
        except Unreadable as problem:
            value = problem
        except (ValueError, RecursionError):
            if not line.strip(" \t\n\x1a"):
                continue
            value = Unreadable("it is not JSON")
        yield f"{name}{number}", value


def _parsed(line: str) -> Json:
    try:
        return from_json(line)
    except (ValueError, TypeError):  # the quicker parser refuses half an emoji, as in text that was clipped
        return _decoder.decode(_checked(line))


def _checked(text: str) -> str:
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        raise Unreadable("it is not UTF-8")
    return text


def _items(file: TextIO, text: str, is_list: bool, path: Path) -> Iterator[tuple[str, Json]]:
    """Yield the items of a list, or else objects that each span several lines. `text` was read already."""
    at = number = 0
    while True:
        at = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("[" if not is_list else "]", at):  # files that were joined hold several lists
            is_list, at = not is_list, at + 1
            continue
        place = f"{path}, item {number + 1}"
        try:
            value, end = _decoder.raw_decode(text, at)
            _checked(text[at:end])
        except Unreadable as problem:
            value = problem
        except (ValueError, RecursionError):
            rest = text[at:]
            if len(rest) < LARGEST_ENTRY and (more := file.read(max(MEGABYTE, len(rest)))):
                text, at = rest + more, 0
                continue
            if rest or is_list:
                yield (
                    place,
                    Unreadable(f"it is cut short, is not JSON or {_TOO_LONG[3:]}, so the rest is unread"),
                )
            return
        yield place, value
        at, number = end, number + 1
