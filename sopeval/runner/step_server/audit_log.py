"""Write the audit trail: each call as it happens, and each run as a record that `sopeval show` reads."""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from sopeval.core.errors import UsageError
from sopeval.core.store.jsonl import to_line
from sopeval.core.store.manifest import MANIFEST_FILE
from sopeval.core.store.reader import TRIALS_FILE
from sopeval.core.store.writer import JsonlAppender
from sopeval.core.values import Json

CALLS_FILE = "calls.jsonl"
_PRIVATE = 0o600  # the files hold whatever the tools return


class Trail(ExitStack):
    """The open files of an audit trail. Several servers can share one folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        if (folder / MANIFEST_FILE).exists():
            raise UsageError(f"--out: {folder} holds an evaluation. Keep the audit trail in another folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._calls = JsonlAppender(folder / CALLS_FILE, self, _PRIVATE)
            self._runs = JsonlAppender(folder / TRIALS_FILE, self, _PRIVATE)
        except OSError as error:
            self.close()
            raise UsageError(
                f"Cannot write the audit trail to {folder}: {error.strerror}. Name another folder with --out."
            ) from None

    def add_call(self, call: dict[str, Json]) -> None:
        _append(self._calls, call)

    def add_run(self, record: dict[str, Json]) -> None:
        _append(self._runs, record)


def _append(file: JsonlAppender, record: dict[str, Json]) -> None:
    file.append(to_line({"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | record))
