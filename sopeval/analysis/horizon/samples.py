"""Pick one experiment's records out of a run."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pandas as pd
from pydantic import ValidationError

from sopeval.analysis.horizon.measures import Measures
from sopeval.analysis.table import Column
from sopeval.analysis.trials import Trials
from sopeval.errors import UsageError
from sopeval.files.settings import first_problem

M = TypeVar("M", bound=Measures)
K = TypeVar("K", bound=tuple[Any, ...])

KEYS_PER_TURN = Column("keys_per_turn", "keys a turn", "name")
PROMPT = Column("prompt", "prompt", "name")
SAMPLES = Column("samples", "samples", "count")
CENSORED = Column("censored", "censored", "count")
FORMAT_FAILURES = Column("format_failures", "format failures", "rate")


@dataclass(frozen=True)
class Sample(Generic[M]):
    model: str
    task: tuple[str, str, int]
    """Domain, task id and repeat: what pairs it with a sample of another condition."""
    status: str
    correct: bool
    tokens: float
    """Input and output together, or NaN."""
    measures: M

    @property
    def censored(self) -> bool:
        """Cut short by a limit that says nothing of the model's arithmetic."""
        return self.status in ("context_overflow", "timeout")


def has(kind: type[Measures]) -> Callable[[Trials], bool]:
    return lambda trials: not rows_of(trials, kind).empty


def rows_of(trials: Trials, kind: type[Measures]) -> pd.DataFrame:
    return trials.experiments[trials.experiments["experiment"] == kind.experiment]


def samples_of(trials: Trials, kind: type[M]) -> list[Sample[M]]:
    samples = []
    for row in rows_of(trials, kind).to_dict("records"):
        try:
            measures = kind.model_validate(row["measures"])
        except ValidationError as error:
            raise UsageError(
                f"{row['source']}, line {row['line']}: in `measures`, {first_problem(error)}. "
                "Mend or remove that line."
            ) from None
        task = (row["domain"], row["task_id"], row["repeat"])
        tokens = row["input_tokens"] + row["output_tokens"]
        samples.append(Sample(row["model"], task, row["status"], row["correct"], tokens, measures))
    return samples


def grouped(samples: Iterable[Sample[M]], by: Callable[[Sample[M]], K]) -> dict[K, list[Sample[M]]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[by(sample)].append(sample)
    return {key: groups[key] for key in sorted(groups)}


def counted(samples: Iterable[Sample[M]]) -> list[Sample[M]]:
    return [sample for sample in samples if sample.status != "error"]
