"""The trials that a report is about."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sopeval.core.errors import UsageError
from sopeval.core.records import DEFAULT_THRESHOLD, Trial
from sopeval.core.store.manifest import Manifest
from sopeval.core.values import Json

Record = dict[str, Json]


@dataclass(frozen=True, eq=False)
class Trials:
    frame: pd.DataFrame
    """A row for each SOP trial, sorted by its key. docs/reports.md lists the columns."""
    experiments: pd.DataFrame
    """The same for records that name an `experiment`, with their `measures`. No ordinary table reads it."""
    manifests: dict[Path, Manifest]
    warnings: list[str]
    """What a reader should know of how the trials were put together."""
    _read: Callable[[Path, Container[int]], Iterator[tuple[int, Trial, Callable[[], Record]]]]

    def records(self, rows: pd.DataFrame) -> Iterator[tuple[int, Record]]:
        """Yield (row label, whole record) for some rows of `frame`, read again from their files."""
        return ((label, record()) for label, _, record in self._reread(rows))

    def typed(self, rows: pd.DataFrame) -> Iterator[tuple[int, Trial]]:
        """Yield what `records` does, with each record as a `Trial`. For use within sopeval."""
        return ((label, trial) for label, trial, _ in self._reread(rows))

    def _reread(self, rows: pd.DataFrame) -> Iterator[tuple[int, Trial, Callable[[], Record]]]:
        for source, group in rows.groupby("source"):
            labels = dict(zip(group["line"], group.index, strict=True))
            for line, trial, record in self._read(Path(str(source)), labels):
                yield labels[line], trial, record


@dataclass(frozen=True)
class Options:
    threshold: float = DEFAULT_THRESHOLD
    """The share of its expected tools that an adherent trial calls."""
    baseline: str = "prompt"
    thresholds: tuple[float, ...] | None = None
    """The rows of the `thresholds` table, in place of the quarters and `threshold`."""

    def __post_init__(self) -> None:
        for value in (self.threshold, *self.sweep):
            if not 0 <= value <= 1:
                raise UsageError(f"A threshold is a number from 0 to 1, and {value!r} is not.")

    @property
    def sweep(self) -> list[float]:
        return sorted(set(self.thresholds or (0.0, 0.25, 0.5, 0.75, 1.0, self.threshold)))
