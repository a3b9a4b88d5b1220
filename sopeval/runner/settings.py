"""Everything that a run is asked to do."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from sopeval.domain.tasks import Selection
from sopeval.models.base import DEFAULT_MODEL, ModelSettings


class RunSettings(BaseModel, frozen=True, extra="forbid"):
    models: list[ModelSettings] = [ModelSettings(name=DEFAULT_MODEL)]
    domains: list[str] = ["order_fulfillment"]
    modes: list[str] = ["prompt", "mcp"]
    data: Path | None = None
    tasks: Literal["official", "generated"] | None = None
    tools: Literal["repaired", "upstream"] = "repaired"
    split: Literal["dev", "test", "all"] = "all"
    winnable: bool = False
    limit: int | None = Field(default=None, gt=0)
    repeats: int = Field(default=1, gt=0, le=1000)
    seed: int = 0
    concurrency: int = Field(default=8, gt=0, le=10_000)
    max_turns: int | None = Field(default=None, gt=0)
    timeout: float | None = Field(default=None, gt=0)

    @property
    def selection(self) -> Selection:
        return Selection(self.data, self.tasks, self.tools, self.split, self.limit, self.seed, self.winnable)
