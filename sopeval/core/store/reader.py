"""Read the records of a run folder."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic_core import from_json

from sopeval.core.errors import UsageError
from sopeval.core.records import FORMAT, Transcript
from sopeval.core.values import Json

TRIALS_FILE = "trials.jsonl"
TRANSCRIPTS_FILE = "transcripts.jsonl"

Numbered = Iterator[tuple[int, dict[str, Json]]]
Warn = Callable[[str], None]


def read_lines(path: Path, warn: Warn | None = None) -> Numbered:
    """Yield each record of a UTF-8 JSONL file with its line number, skipping a torn last line."""
    try:
        with path.open("rb") as file:
            yield from parse_lines(file, path, warn)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def parse_lines(lines: Iterable[bytes], path: Path, warn: Warn | None) -> Numbered:
    for number, line in enumerate(lines, 1):
        if line.isspace() or not line.strip(b"\x1a"):  # the end-of-file mark of old Windows tools
            continue
        try:
            record = from_json(line.removeprefix(codecs.BOM_UTF8))
        except ValueError:
            if not line.endswith(b"\n"):
                if warn:
                    warn(f"{path}, line {number}, is cut short and is left out.")
                return
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"{path}, line {number}: not a JSON object. Mend or remove that line.")
        if isinstance(record.get("format"), int) and record["format"] > FORMAT:
            raise UsageError(f"{path}, line {number}: written by a later sopeval. Upgrade to read it.")
        yield number, record


def read_transcript(folder: Path, offset: int) -> Transcript:
    """Return the transcript that a trial's `transcript_at` points to."""
    with (folder / TRANSCRIPTS_FILE).open("rb") as file:
        file.seek(offset)
        return Transcript.model_validate_json(file.readline())
