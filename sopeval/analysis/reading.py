"""Read files of trials as rows, on several cores where a file is large."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from sopeval.analysis.floors import read_floors
from sopeval.analysis.foreign import read_rows, read_trials
from sopeval.analysis.rows import COLUMNS, row_of
from sopeval.analysis.schema import is_experiment, to_record, to_trial
from sopeval.analysis.scoring import Rescorer
from sopeval.analysis.tables.registry import Derive
from sopeval.analysis.trials import Record
from sopeval.core.cores import forked, shares
from sopeval.core.records import ToolTrouble, Trial, TrialKey

Values = tuple[object, ...]
_TROUBLES = {
    "crashed": ("crashed, hung or was down", "Their traces hold its error."),
    "unsteady": ("gave a call another result than before", "Keep what it changes in `State`."),
}
_STATUS = COLUMNS.index("status")
_KEY_LENGTH = len(TrialKey._fields)
_LINES_A_CORE = 2000


class _Line(NamedTuple):
    row: Values
    experiment: str | None
    troubles: Mapping[str, ToolTrouble] | None
    is_rescored: bool | None = None
    """Whether rescoring changed it. None if it could not be scored."""


@dataclass
class Reading:
    """The rows of the files read so far. `derived` gives the columns that tables add."""

    derived: Mapping[str, Derive]
    rows: list[Values] = field(default_factory=list)
    experiments: list[Values] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unread: int = 0
    """Trials with no answer whose replies rescoring could not read."""
    troubles: dict[tuple[Path, TrialKey], Mapping[str, ToolTrouble]] = field(default_factory=dict)

    def add(self, path: Path, rescorer: Rescorer | None) -> None:
        """Read one file. Where a trial's key stands twice in it, the last line counts."""
        rows: dict[Values, Values] = {}
        experiments: dict[Values, Values] = {}
        changed: dict[Values, bool | None] = {}
        replaced = 0
        for line in self._lines(path, rescorer):
            key = line.row[:_KEY_LENGTH]
            if line.troubles or (path, key) in self.troubles:
                self.troubles[path, TrialKey._make(key)] = line.troubles or {}
            if line.experiment:
                experiments[line.experiment, *key] = line.row
                continue
            if rescorer:
                changed[key] = line.is_rescored
            replaced += key in rows and rows[key][_STATUS] != "error"
            rows[key] = line.row
        self.rows += rows.values()
        self.unread += sum(changed[key] is None and rows[key][_STATUS] == "no_answer" for key in changed)
        self.experiments += experiments.values()
        if replaced:
            self.warnings.append(
                f"{path}: {replaced:,} trials are replaced by a later line with the same key. "
                "If they are repeats, number them in `repeat`."
            )
        if outcomes := list(changed.values()):
            self.warnings.append(
                f"{path}: rescoring changed {outcomes.count(True):,} of {len(rows):,} trials."
            )
        if lacking := outcomes.count(None):
            self.warnings.append(
                f"{path}: {lacking:,} trials lack `expected` or `answer`, and keep their score."
            )

    def _lines(self, path: Path, rescorer: Rescorer | None) -> Iterator[_Line]:
        source, floors = str(path), read_floors(path.parent, self.warnings.append)

        def reduce(number: int, trial: Trial) -> _Line:
            troubles, is_rescored = trial.tool_troubles or None, None
            if is_experiment(trial):
                name = trial.experiment
                return _Line((*row_of(trial), source, number, name, trial.measures), name, troubles)
            if rescorer:
                scores, was = rescorer.scores(trial), trial.correct
                trial = trial.model_copy(update=scores)
                is_rescored = None if scores is None else trial.correct != was
            derived = (derive(trial) for derive in self.derived.values())
            scripts = floors.get((trial.domain, trial.task_id, trial.mode), trial.floors or None)
            return _Line((*row_of(trial), source, number, scripts, *derived), None, troubles, is_rescored)

        def read(only: range) -> tuple[list[_Line], list[str]]:
            warnings: list[str] = []
            return [reduce(*each) for each in read_trials(path, warnings.append, only)], warnings

        with forked([partial(read, only) for only in _parts(path)]) as wait:
            lines, warnings = zip(*wait(), strict=True)
        self.warnings += chain(*warnings)
        return chain(*lines)

    def about_tools(self) -> Iterator[str]:
        """Yield a warning for each tool that crashed or was unsteady, with its trials by mode."""
        modes: defaultdict[tuple[str, str, ToolTrouble], Counter[str]] = defaultdict(Counter)
        for (_, key), tools in self.troubles.items():
            for tool, trouble in tools.items():
                modes[key.domain, tool, trouble][key.mode] += 1
        for (domain, tool, trouble), counts in sorted(modes.items()):
            what, remedy = _TROUBLES[trouble]
            each = ", ".join(f"{count:,} under {mode}" for mode, count in sorted(counts.items()))
            yield (
                f"The tool {tool} of {domain} {what} in {counts.total():,} of the trials ({each}). "
                f"That is no fault of the model's, and could explain its scores and any lift. {remedy}"
            )


def _parts(path: Path) -> list[range]:
    """Return the line numbers for each core to read."""
    count = 0
    if path.suffix == ".jsonl" and path.is_file():
        with suppress(OSError), path.open("rb") as file:  # reading it will say what is wrong
            count = sum(1 for _ in file)
    *first, last = shares(count, _LINES_A_CORE)
    return [*first, range(last.start, sys.maxsize)]  # a run may still be writing to it


def reread(
    rescorer: Callable[[Path], Rescorer] | None, path: Path, lines: Container[int]
) -> Iterator[tuple[int, Trial, Callable[[], Record]]]:
    """Yield some lines of a file again: each as its number, its trial and a way to get its whole record."""
    again = rescorer(path) if rescorer else None
    for line, row in read_rows(path, only=lines):
        trial = to_trial(row, f"{path}, line {line}")
        if again and not is_experiment(trial) and (scores := again.scores(trial)):
            trial, row = trial.model_copy(update=scores), row | scores
        yield line, trial, partial(to_record, row, trial)
