"""What a failed trial is put down to, and the words for each cause."""

from dataclasses import dataclass
from typing import Literal

from sopeval.analysis.rows import BREACHES, CAUSES

Fault = Literal["model", "sop", "tools", "unclear"]

CAUSE_WORDS = {
    **BREACHES,
    **CAUSES,
    "wrong_output": "wrong output",
    "wrong_branch": "wrong branch",
    "wrong_rule": "following it misses the label",
    "wrong_result": "a result contradicts the label",
    "early_write": "wrote too early",
    "stray_write": "wrote off the task's path",
    "repeated_write": "wrote twice",
    "left_loop": "left a loop early",
}


@dataclass(frozen=True)
class Attribution:
    """The step and the party that a failed trial is put down to."""

    step: int | None
    """None where the SOP has no steps, or none that names the tool."""
    fault: Fault
    cause: str
    detail: str
    """What happened in this trial."""
    evidence: str = ""
    """Why the step is blamed, where that was inferred from many trials."""
    rule: str | None = None
    """The line of the Rules that it broke."""
