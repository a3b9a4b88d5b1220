"""Write a run folder so that a crash at any moment loses no finished trial."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import from_json

from sopeval.errors import UsageError
from sopeval.records import Transcript, Trial, TrialKey
from sopeval.store.manifest import MANIFEST_FILE, Manifest, read_manifest
from sopeval.store.reader import TRANSCRIPTS_FILE, TRIALS_FILE, read_lines

_BLOCK = 1 << 16


@dataclass(frozen=True)
class RunWriter:
    finished: set[TrialKey]
    """Trials that need no further try."""
    _trials: BinaryIO
    _transcripts: BinaryIO

    def append(self, trial: Trial, transcript: Transcript) -> None:
        trial.transcript_at = self._transcripts.tell()
        # The transcript goes first, so that a trial's line never points at nothing.
        for file, record in ((self._transcripts, transcript), (self._trials, trial)):
            file.write(record.model_dump_json().encode() + b"\n")
            file.flush()


@contextmanager
def open_run(folder: Path, manifest: Manifest) -> Iterator[RunWriter]:
    """Start a run folder, or continue one if `manifest` agrees with it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
            _write_manifest(folder, _continued(folder, manifest))
            trials = stack.enter_context(_open_for_append(folder / TRIALS_FILE))
            transcripts = stack.enter_context(_open_for_append(folder / TRANSCRIPTS_FILE))
        except Timeout:
            raise UsageError(
                f"Another sopeval is writing to {folder}. Wait for it, or use another --out."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror}. Use another --out.") from None
        yield RunWriter(_finished(folder / TRIALS_FILE), trials, transcripts)


def _continued(folder: Path, new: Manifest) -> Manifest:
    trials = folder / TRIALS_FILE
    if not trials.is_file() or trials.stat().st_size == 0:
        return new
    old = read_manifest(folder)
    if old is None:
        raise UsageError(
            f"{folder} has trials but no {MANIFEST_FILE}, so it cannot be resumed. Use another --out."
        )
    if differences := list(old.differences(new)):
        raise UsageError(
            f"Cannot resume {folder}: {'; '.join(differences)}. Undo that, or use another --out."
        )
    return old.extended_by(new)


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    draft = folder / f"{MANIFEST_FILE}.new"
    draft.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    draft.replace(folder / MANIFEST_FILE)


def _open_for_append(path: Path) -> BinaryIO:
    """Open a file of lines, first ending a whole last line or dropping a torn one."""
    file = path.open("a+b")
    start, tail = file.seek(0, os.SEEK_END), b""
    while start and b"\n" not in tail:
        size = min(_BLOCK, start)
        start = file.seek(start - size)
        tail = file.read(size) + tail
    before, newline, last = tail.rpartition(b"\n")
    if last:
        try:
            from_json(last)
            file.write(b"\n")
        except ValueError:
            file.truncate(start + len(before + newline))
    file.seek(0, os.SEEK_END)
    return file


def _finished(path: Path) -> set[TrialKey]:
    statuses = {}
    for number, record in read_lines(path):
        try:
            statuses[TrialKey(*(record[name] for name in TrialKey._fields))] = record["status"]
        except KeyError as missing:
            raise UsageError(
                f"{path}, line {number}: {missing} is missing. Mend or remove that line."
            ) from None
    return {key for key, status in statuses.items() if status != "error"}
