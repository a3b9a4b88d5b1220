"""Everything that a run is asked to do."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from sopeval.domain.tasks import Selection
from sopeval.models.base import DEFAULT_MODEL, ModelSettings
from sopeval.records import FAULT_KINDS


class BatchOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """How and where trials run. None of it changes a trial."""

    concurrency: int = Field(default=8, gt=0, le=10_000)
    max_cost: float | None = Field(default=None, gt=0)
    """For all that the folder has spent, under every command."""
    scheduler: str | None = Field(default=None, min_length=1)
    workers: int | None = Field(default=None, gt=0, le=256)


class RunSettings(BatchOptions, frozen=True):
    models: list[ModelSettings] = Field(default=[ModelSettings(name=DEFAULT_MODEL)], min_length=1)
    executor_model: ModelSettings | None = None
    domains: list[str] = Field(default=["order_fulfillment"], min_length=1)
    modes: list[str] = Field(default=["prompt", "mcp"], min_length=1)
    data: Path | None = None
    tasks: Literal["official", "generated"] | None = None
    tools: Literal["repaired", "upstream"] = "repaired"
    split: Literal["dev", "test", "all"] = "all"
    winnable: bool = False
    limit: int | None = Field(default=None, gt=0)
    repeats: int = Field(default=1, gt=0, le=1000)
    seed: int = 0
    max_turns: int | None = Field(default=None, gt=0)
    timeout: float | None = Field(default=None, gt=0)
    faults: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    lint: bool = True

    @field_validator("faults")
    @classmethod
    def _check_faults(cls, faults: dict[str, float]) -> dict[str, float]:
        if unknown := [kind for kind in faults if kind not in FAULT_KINDS]:
            raise ValueError(f"there is no fault {unknown[0]!r}. Choose from: {', '.join(FAULT_KINDS)}")
        if round(sum(faults.values()), 9) > 1:
            raise ValueError("the rates add up to more than 1")
        return faults

    @property
    def selection(self) -> Selection:
        return Selection(self.data, self.tasks, self.tools, self.split, self.limit, self.seed, self.winnable)
