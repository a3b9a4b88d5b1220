"""Write a command's result."""

import sys
from collections.abc import Sequence
from pathlib import Path

from sopeval.errors import UsageError


def write_result(content: str, out: Path | None, sources: Sequence[Path] = ()) -> None:
    """Send a command's result to `--out`, or to stdout. It never replaces `sources`, or any run's records."""
    if out is None:
        sys.stdout.write(content)
        return
    try:
        _refuse_overwriting(out, sources)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--out: cannot write {out}: {error.strerror}. Name another file.") from None


def _refuse_overwriting(out: Path, sources: Sequence[Path]) -> None:
    from sopeval.store.manifest import MANIFEST_FILE
    from sopeval.store.reader import TRANSCRIPTS_FILE, TRIALS_FILE
    from sopeval.store.spend import SPEND_FILE

    records = (TRIALS_FILE, TRANSCRIPTS_FILE, SPEND_FILE, MANIFEST_FILE)
    if out.is_file() and (out.resolve().name in records or any(map(out.samefile, sources))):
        raise UsageError(f"--out: {out} holds the records of a run, which would be lost. Name another file.")
