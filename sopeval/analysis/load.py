"""Load run folders and files of trials as one DataFrame, with a row for each trial."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd

from sopeval.analysis import selection
from sopeval.analysis.foreign import read_records
from sopeval.analysis.merge import merged, some
from sopeval.analysis.registry import Derive, table_kinds
from sopeval.analysis.rescore import Rescorer
from sopeval.analysis.rows import COLUMNS, NUMBERS, row_of
from sopeval.analysis.schema import is_experiment
from sopeval.analysis.trials import Record, Trials
from sopeval.errors import UsageError, unknown
from sopeval.records import TrialKey
from sopeval.store.manifest import MANIFEST_FILE, Manifest, read_manifest
from sopeval.store.reader import TRIALS_FILE
from sopeval.values import key

Source = str | os.PathLike[str]
Values = tuple[object, ...]
_STATUS = COLUMNS.index("status")


def load_trials(
    sources: Source | Sequence[Source],
    *,
    rescore: bool = False,
    prose_answers: bool = False,
    winnable: bool = False,
    pool: Literal["all", "paper"] = "all",
    expected_tools: Literal["recorded", "majority"] = "recorded",
) -> Trials:
    """Read run folders, or JSONL or CSV files. The other arguments are the flags of `sopeval report`."""
    if pool not in ("all", "paper"):
        raise unknown("pool", pool, ["all", "paper"])
    if expected_tools not in ("recorded", "majority"):
        raise unknown("source of expected tools", expected_tools, ["recorded", "majority"])
    files = _files([sources] if isinstance(sources, str | os.PathLike) else sources)
    derived = {name: derive for kind in table_kinds().values() for name, derive in kind.derive.items()}
    rescorer = partial(Rescorer, prose=prose_answers) if rescore or prose_answers else None
    read = _Reading(derived)
    for path in files:
        read.add(path, rescorer(path) if rescorer else None)
    warnings = read.warnings
    if prose_answers:
        warnings.append("Answers that were only stated in words count here (--prose-answers).")
    manifests = _manifests(files, warnings)
    frame = merged(_frame(read.rows, list(derived)), manifests, warnings)
    experiments = merged(_frame(read.experiments, ["experiment", "measures"]), manifests, warnings)
    if not frame.empty:
        frame = selection.with_estimated_tools(frame, warnings) if expected_tools == "majority" else frame
        frame = selection.only_winnable(frame, warnings) if winnable else frame
        frame = selection.paper_pool(frame, warnings) if pool == "paper" else frame
    frame = frame.assign(task=frame.groupby(["domain", "task_id"]).ngroup()).reset_index(drop=True)
    warnings = list(dict.fromkeys([*warnings, *_disagreements(frame), *_near_duplicates(frame)]))
    again = partial(_records, rescorer)
    return Trials(frame, experiments.reset_index(drop=True), manifests, warnings, again)


def _files(sources: Sequence[Source]) -> list[Path]:
    files: dict[Path, Path] = {}
    for source in map(Path, sources):
        path = source / TRIALS_FILE if source.is_dir() else source
        if source.is_dir() and not path.exists():
            if (source / MANIFEST_FILE).exists():  # a run that has finished no trial
                continue
            raise UsageError(f"{source} has no {TRIALS_FILE}. Name a run folder, or a file of trials.")
        files.setdefault(path.resolve(), path)
    return list(files.values())


def _records(rescorer: Callable[[Path], Rescorer] | None, path: Path) -> Iterator[tuple[int, Record]]:
    again = rescorer(path) if rescorer else None
    for line, record in read_records(path):
        changes = again.scores(record) if again and not is_experiment(record) else None
        yield line, record | changes if changes else record


@dataclass
class _Reading:
    derived: Mapping[str, Derive]
    rows: list[Values] = field(default_factory=list)
    experiments: list[Values] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, path: Path, rescorer: Rescorer | None) -> None:
        """Where a trial's key stands twice in a file, the last line counts."""
        rows: dict[Values, Values] = {}
        experiments: dict[Values, Values] = {}
        changed: dict[Values, bool | None] = {}
        source, replaced = str(path), 0
        for line, record in read_records(path, self.warnings.append):
            trial = tuple(record[name] for name in TrialKey._fields)
            if is_experiment(record):
                name = record["experiment"]
                experiments[name, *trial] = (*row_of(record), source, line, name, record["measures"])
                continue
            if rescorer:
                scores, was = rescorer.scores(record), record["correct"]
                record.update(scores or {})
                changed[trial] = None if scores is None else record["correct"] != was
            replaced += trial in rows and rows[trial][_STATUS] != "error"
            rows[trial] = (
                *row_of(record),
                source,
                line,
                *(derive(record) for derive in self.derived.values()),
            )
        self.rows += rows.values()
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


def _frame(rows: list[Values], more: list[str]) -> pd.DataFrame:
    """Empties `rows`. It goes a column at a time, as pandas would first copy them all into one table."""
    kinds = dict.fromkeys(NUMBERS, "float64") | dict.fromkeys(["correct", "scripted", "verified"], "bool")
    kinds["transcript_at"] = "Int64"
    columns = {
        name: pd.Series([row[place] for row in rows], dtype=kinds.get(name))
        for place, name in enumerate([*COLUMNS, "source", "line", *more])
    }
    rows.clear()
    return pd.DataFrame(columns, copy=False)


def _manifests(files: list[Path], warnings: list[str]) -> dict[Path, Manifest]:
    manifests = {}
    for folder in (path.parent for path in files if path.name == TRIALS_FILE):
        try:
            if manifest := read_manifest(folder):
                manifests[folder] = manifest
        except UsageError as problem:  # the trials can be reported without it
            warnings.append(str(problem))
    return manifests


def _disagreements(frame: pd.DataFrame) -> list[str]:
    """Files from other harnesses have no hashes, but their expected tools can still show a changed task."""
    kinds = frame.drop_duplicates(["task", "expected_tools"]).dropna(subset="expected_tools")
    odd = kinds[kinds.duplicated("task")].drop_duplicates("task")
    tasks = [f"{domain} {task}" for domain, task in zip(odd["domain"], odd["task_id"], strict=True)]
    return [f"Trials of one task differ in their expected tools: {some(tasks)}."] if tasks else []


def _near_duplicates(frame: pd.DataFrame) -> Iterator[str]:
    """A spreadsheet capitalises a word as it is typed, which would split a group without a sign."""
    for column in ("model", "domain", "mode"):
        spellings: dict[str, str] = {}
        for name in sorted(frame[column].unique()):
            if (first := spellings.setdefault(key(name), name)) != name:
                yield f"{first!r} and {name!r} count as two {column}s. If they are one, spell them alike."
