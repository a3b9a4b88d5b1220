"""What each experiment stores in a trial's `measures`: what happened, not yet scored."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import pandas as pd
from pydantic import BaseModel, Field, ValidationError, model_validator

from sopeval.analysis.tables.base import Column
from sopeval.analysis.trials import Trials
from sopeval.core.errors import UsageError
from sopeval.core.files import first_problem

Prompt = Literal["direct", "cot"]


class Measures(BaseModel, frozen=True):
    experiment: ClassVar[str]


class Rollout(Measures, frozen=True):
    """A running sum, kept over many turns."""

    experiment = "running_sum"

    keys_per_turn: int = Field(gt=0)
    prompt: Prompt
    window: int | None
    votes: int
    steps: int
    """The keys in the whole rollout, whose last turn may be short."""
    added: list[int]
    """What each turn's keys add up to."""
    answers: list[int | None]
    """None is a reply that could not be read. A rollout with fewer answers than turns is censored."""

    @model_validator(mode="after")
    def _no_answer_without_a_turn(self) -> "Rollout":
        if len(self.answers) > len(self.added):
            raise ValueError("there are more answers than turns")
        return self


class Continuation(Measures, frozen=True):
    """One turn, after a made-up history."""

    experiment = "self_conditioning"

    keys_per_turn: int
    prompt: Prompt
    turn: int
    error_rate: float
    errors_shown: int
    shown_total: int
    """The total that the history ends on."""
    true_total: int
    added: int
    answer: int | None


class SingleTurn(Measures, frozen=True):
    """Many keys at once, and only their sum."""

    experiment = "single_turn"

    keys: int = Field(gt=0)
    most_keys: int
    """Where the search must stop."""
    prompt: Prompt
    total: int
    answer: int | None


class Statement(Measures, frozen=True):
    """What a model says that the SOP requires. Its answer is the trial's."""

    experiment = "knowing_say"

    tools: list[str]


class PlanRun(Measures, frozen=True):
    """A plan, run without its author. Its calls are the trial's."""

    experiment = "knowing_plan"

    first_failure: int | None
    """The position, from 1, of the first call that failed where a faithful executor's does not."""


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
