"""The facts that mock tools look things up in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

Row = Mapping[str, str]


@dataclass(frozen=True)
class Dataset:
    """A domain's task rows, without the columns that would give the answer away.

    A tool gets it by declaring a parameter of this type, which the model does not see.
    """

    rows: Sequence[Row]
    upstream: bool = False
    """Whether to keep the defects of SOP-Bench's own tools."""
    current: Row | None = None
    """The row of the task in hand, if there is one."""
    _indexes: dict[str, dict[str, Row]] = field(default_factory=dict, repr=False, compare=False)

    def for_task(self, row: Row) -> "Dataset":
        return replace(self, current=row)

    def find(self, column: str, value: str) -> Row | None:
        """The row with this value. Where several have it, the task's own row, or else the first."""
        if self.current is not None and self.current.get(column) == value:
            return self.current
        if column not in self._indexes:
            self._indexes[column] = {row[column]: row for row in reversed(self.rows) if column in row}
        return self._indexes[column].get(value)
