"""A loaded domain, and one of its tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from sopeval.domain.generate import Generator
from sopeval.domain.rules import Rules
from sopeval.records import ExpectedStep, Split
from sopeval.sop.model import Sop
from sopeval.tools.tool import Tool
from sopeval.values import Json


class DomainConfig(BaseModel, frozen=True, extra="forbid"):
    """A folder's `domain.toml`."""

    description: str = ""
    id_column: str
    inputs: list[str] = Field(min_length=1)
    """The columns that the model is shown."""
    facts: list[str] = []
    """The other columns that tools may read. No tool sees a column that is in neither list."""
    generated_only: list[str] = []
    """Those of `facts` that a task table need not have."""
    blank: str = ""
    """What the model is shown for an empty input."""
    tools: str = "tools.py"
    """A file in the folder, or the name of an installed module."""
    distractors: list[str] = []
    """Tools that are on offer but deliberately in no step."""


@dataclass(frozen=True)
class Domain:
    name: str
    folder: Path
    config: DomainConfig
    sop: Sop
    tools: Mapping[str, Tool]
    tools_source: str
    rules: Rules
    generator: Generator | None


class Task(BaseModel, frozen=True):
    id: str
    split: Split
    inputs: dict[str, str]
    """All that the model is told."""
    row: dict[str, str]
    """All that the tools may read."""
    expected: dict[str, Json]
    expected_tools: list[str] | None
    expected_steps: list[ExpectedStep] | None
    winnable: bool | None
    """Whether a faithful executor gets it right with these tools."""
