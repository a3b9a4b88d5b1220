"""The choices that a report is made with."""

from dataclasses import dataclass

from sopeval.errors import UsageError
from sopeval.records import DEFAULT_THRESHOLD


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
