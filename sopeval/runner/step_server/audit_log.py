"""The audit trail: every call as it happens, and each run as a record that `sopeval show` reads."""

import os
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from pydantic_core import to_json

from sopeval.core.errors import UsageError
from sopeval.core.store.manifest import MANIFEST_FILE
from sopeval.core.store.reader import TRIALS_FILE
from sopeval.core.values import Json

CALLS_FILE = "calls.jsonl"
_BLOCK = 1 << 16


class Trail(ExitStack):
    """Each line is one unbuffered append, so a crash loses none and several servers can share a folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        if (folder / MANIFEST_FILE).exists():
            raise UsageError(f"--out: {folder} holds an evaluation. Keep the audit trail in another folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._calls, self._runs = self._open(CALLS_FILE), self._open(TRIALS_FILE)
        except OSError as error:
            self.close()
            raise UsageError(
                f"Cannot write the audit trail to {folder}: {error.strerror}. Name another folder with --out."
            ) from None

    def add_call(self, call: dict[str, Json]) -> None:
        _append(self._calls, call)

    def add_run(self, record: dict[str, Json]) -> None:
        _append(self._runs, record)

    def _open(self, name: str) -> BinaryIO:
        def private(path: str, flags: int) -> int:  # it holds whatever the tools return
            return os.open(path, flags, 0o600)

        file = self.enter_context(open(self.folder / name, "a+b", buffering=0, opener=private))  # noqa: SIM115
        _drop_torn_line(file)
        return file


def _append(file: BinaryIO, record: dict[str, Json]) -> None:
    line = to_json({"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | record) + b"\n"
    if file.write(line) < len(line):
        _drop_torn_line(file)
        raise OSError("the disk is full")


def _drop_torn_line(file: BinaryIO) -> None:
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            end = start + newline + 1
            break
        end = start
    if end < size:
        file.truncate(end)
