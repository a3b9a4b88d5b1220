"""All that one trial of an SOP task needs, apart from its models."""

from dataclasses import dataclass

from sopeval.domain.model import Task
from sopeval.domain.tasks import TaskSet
from sopeval.modes.registry import Mode
from sopeval.records import TrialKey
from sopeval.runner.settings import RunSettings


@dataclass(frozen=True)
class Job:
    key: TrialKey
    task_set: TaskSet
    task: Task
    mode: Mode
    settings: RunSettings
    max_tokens: int
    """The cap on each reply of the model under test."""
