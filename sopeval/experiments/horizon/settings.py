"""The settings of `sopeval horizon`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sopeval.experiments.horizon import dataset
from sopeval.models.base import ModelSettings
from sopeval.runner.settings import BatchOptions

Experiment = Literal["length", "self-conditioning", "window", "vote", "single-turn", "sop"]
_Steps = Annotated[int, Field(gt=0, le=dataset.MOST_STEPS)]


class HorizonSettings(BatchOptions, frozen=True):
    """The command's flags, validated. Each field has its flag's name."""

    models: list[ModelSettings]
    experiment: Experiment = "length"
    samples: int = Field(default=20, gt=0, le=10_000)
    seed: int = 0
    dataset: Path | None = None
    cot: bool = False
    turns: _Steps = 100
    keys_per_turn: tuple[_Steps, ...] = (1,)
    error_rate: tuple[Annotated[float, Field(ge=0, le=1)], ...] = (0, 0.25, 0.5, 0.75, 1)
    window: tuple[_Steps, ...] = (1, 25)
    votes: tuple[Annotated[int, Field(ge=2, le=1000)], ...] = (10,)
    steps: tuple[Annotated[int, Field(ge=5, le=500)], ...] = (5, 10, 20, 50)
    branching: tuple[Annotated[float, Field(ge=0, le=1)], ...] = (0,)
    mode: tuple[str, ...] = ("prompt", "mcp", "mcp-scoped")
