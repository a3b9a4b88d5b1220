"""What each experiment stores in a trial's `measures`: what happened, not yet scored."""

from typing import ClassVar, Literal

from pydantic import BaseModel, Field, model_validator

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
