"""Append JSON lines so that a crash or a full disk leaves no half line."""

import codecs
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pydantic_core import from_json

_BLOCK = 1 << 16


class JsonlAppender:
    """An append-only file that `stack` closes. A line is one unbuffered write, so processes can share it."""

    def __init__(self, path: Path, stack: ExitStack, permissions: int = 0o666) -> None:
        opener = partial(os.open, mode=permissions)
        self._file = stack.enter_context(open(path, "a+b", buffering=0, opener=opener))  # noqa: SIM115
        self._is_synced = True
        self._repair_last_line()

    def append(self, record: bytes) -> int:
        """Write the whole line or none of it, and return its offset."""
        line, written = record + b"\n", 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except BaseException:
            if written:
                self._file.truncate(self._file.tell() - written)
            raise
        self._is_synced = False
        return self._file.tell() - written

    def sync(self) -> None:
        if not self._is_synced:
            self._is_synced = True
            os.fsync(self._file.fileno())

    def _repair_last_line(self) -> None:
        """End a last line that is whole, or drop one that is torn."""
        file = self._file
        start, tail = file.seek(0, os.SEEK_END), b""
        while start and b"\n" not in tail:
            size = min(_BLOCK, start)
            start = file.seek(start - size)
            tail = file.read(size) + tail
        before, newline, last = tail.rpartition(b"\n")
        if last:
            try:
                from_json(last.removeprefix(codecs.BOM_UTF8))
                file.write(b"\n")
            except ValueError:
                file.truncate(start + len(before + newline))
