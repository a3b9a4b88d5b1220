"""Read the records of a run folder."""

from collections.abc import Iterator
from pathlib import Path

from pydantic_core import from_json

from sopeval.errors import UsageError
from sopeval.records import FORMAT, Transcript
from sopeval.values import Json

TRIALS_FILE = "trials.jsonl"
TRANSCRIPTS_FILE = "transcripts.jsonl"


def read_lines(path: Path) -> Iterator[tuple[int, dict[str, Json]]]:
    """Each record with its line number. A last line that a crash cut short is passed over."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    record = from_json(line.removeprefix(b"\xef\xbb\xbf"))
                except ValueError:
                    if not line.endswith(b"\n"):
                        return
                    record = None
                if not isinstance(record, dict):
                    raise UsageError(f"{path}, line {number}: not a JSON object. Mend or remove that line.")
                if isinstance(record.get("format"), int) and record["format"] > FORMAT:
                    raise UsageError(
                        f"{path}, line {number}: written by a later sopeval. Upgrade to read it."
                    )
                yield number, record
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_transcript(folder: Path, offset: int) -> Transcript:
    """The transcript that a trial's `transcript_at` points to."""
    with (folder / TRANSCRIPTS_FILE).open("rb") as file:
        file.seek(offset)
        return Transcript.model_validate_json(file.readline())
