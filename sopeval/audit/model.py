"""What an audit finds."""

from typing import Literal

from pydantic import BaseModel

Kind = Literal[
    "unwinnable",
    "tool_defect",
    "leak",
    "duplicate_id",
    "tool_fails",
    "tool_empty",
    "tool_random",
    "unused_branch",
    "unused_label",
    "unknown_ceiling",
]


class Finding(BaseModel, frozen=True):
    kind: Kind
    subject: str | None = None
    """The tool, column, step or label that it is about."""
    message: str
    tasks: list[str] = []


class Audit(BaseModel, frozen=True):
    domain: str
    source: str
    tools: str
    tasks: int
    ceiling: float | None
    majority_baseline: float
    unwinnable: list[str]
    findings: list[Finding]
