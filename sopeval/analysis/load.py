"""Load trial records as one DataFrame, with a row for each trial."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from pydantic import BaseModel, ValidationError

from sopeval.analysis.registry import table_kinds
from sopeval.analysis.trials import Trials
from sopeval.errors import UsageError
from sopeval.files.settings import first_problem
from sopeval.records import HARNESS_TOOLS, Status, TrialKey, Usage, coverage
from sopeval.store.manifest import read_manifest
from sopeval.store.reader import TRIALS_FILE, read_lines

_MEASURES = ["coverage", "input_tokens", "output_tokens", "cost_usd", "latency_s"]
_ORIGIN = ["source", "line", "transcript_at"]
COLUMNS = [
    *TrialKey._fields,
    "status",
    "correct",
    "path",
    "scripted",
    *_MEASURES,
    "source",
    "line",
    "transcript_at",
]


class _Named(BaseModel):
    name: str


class _Scores(BaseModel, coerce_numbers_to_str=True):
    """The part of a record that tables need. Other harnesses may leave out what has a default."""

    model: str
    domain: str
    task_id: str
    mode: str
    repeat: int = 0
    status: Status = "ok"
    correct: bool
    expected_tools: list[str] | None
    tool_calls: list[_Named | str]
    usage: Usage | None = None
    cost_usd: float | None = None
    latency_s: float | None = None
    scripted: bool = False
    transcript_at: int | None = None


def load_trials(sources: Sequence[Path]) -> Trials:
    """Read run folders or JSONL files. Where a trial's key stands twice, the last line counts."""
    rows: dict[TrialKey, tuple[object, ...]] = {}
    experiments: dict[TrialKey, tuple[object, ...]] = {}
    derived = {name: derive for kind in table_kinds().values() for name, derive in kind.derive.items()}
    for source in sources:
        path = source / TRIALS_FILE if source.is_dir() else source
        for number, record in read_lines(path):
            try:
                trial = _Scores.model_validate(record)
            except ValidationError as error:
                raise UsageError(f"{path}, line {number}: {first_problem(error)}.") from None
            key = TrialKey(trial.model, trial.domain, trial.task_id, trial.mode, trial.repeat)
            row = (*key, *_values(trial), str(path), number, trial.transcript_at)
            if record.get("experiment"):
                experiments[key] = (*row, record["experiment"], record.get("measures") or {})
            else:
                rows[key] = (*row, *(derive(record) for derive in derived.values()))
    return Trials(
        _frame(rows, [*COLUMNS, *derived]),
        _frame(experiments, [*COLUMNS, "experiment", "measures"]),
        {source: manifest for source in sources if (manifest := read_manifest(source))},
    )


def _frame(rows: dict[TrialKey, tuple[object, ...]], columns: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame([rows[key] for key in sorted(rows)], columns=columns)
    return frame.astype(dict.fromkeys(_MEASURES, float))


def _values(trial: _Scores) -> tuple[object, ...]:
    names = (call if isinstance(call, str) else call.name for call in trial.tool_calls)
    path = tuple(name for name in names if name not in HARNESS_TOOLS)
    usage = trial.usage or Usage()
    return (
        trial.status,
        trial.correct,
        path,
        trial.scripted,
        coverage(trial.expected_tools, path),
        usage.input_tokens,
        usage.output_tokens,
        trial.cost_usd,
        trial.latency_s,
    )
