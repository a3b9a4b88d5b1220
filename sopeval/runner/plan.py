"""Check a run's settings and work out its trials, before anything is spent."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from sopeval.domain.loader import load_domains
from sopeval.domain.model import Task
from sopeval.domain.tasks import TaskSet, load_tasks
from sopeval.modes.registry import Mode, find_modes
from sopeval.records import TrialKey
from sopeval.runner.settings import RunSettings
from sopeval.store.manifest import DomainEntry, Manifest, digest
from sopeval.version import __version__


@dataclass(frozen=True)
class Job:
    key: TrialKey
    task_set: TaskSet
    task: Task


@dataclass(frozen=True)
class Plan:
    settings: RunSettings
    modes: dict[str, Mode]
    task_sets: list[TaskSet]

    def jobs(self, model: str) -> Iterator[Job]:
        """A task's modes are neighbours, so that a run stopped half way still has fair pairs."""
        for repeat in range(self.settings.repeats):
            for task_set in self.task_sets:
                for task in task_set.tasks:
                    for mode in self.modes:
                        yield Job(
                            TrialKey(model, task_set.domain.name, task.id, mode, repeat), task_set, task
                        )

    def manifest(self) -> Manifest:
        settings = self.settings
        return Manifest(
            version=__version__,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            settings=settings.model_dump(mode="json"),
            conditions=settings.model_dump(include={"tools", "seed", "max_turns", "timeout"}),
            models={m.name: m.model_dump(include={"temperature", "max_tokens"}) for m in settings.models},
            modes=list(self.modes),
            domains={task_set.domain.name: _entry(task_set) for task_set in self.task_sets},
        )


def make_plan(settings: RunSettings) -> Plan:
    task_sets = [load_tasks(domain, settings.selection) for domain in load_domains(settings.domains)]
    return Plan(settings, find_modes(settings.modes, task_sets), task_sets)


def _entry(task_set: TaskSet) -> DomainEntry:
    domain = task_set.domain
    hashes = {
        task.id: digest([task.inputs, task.row, task.expected, task.expected_tools])
        for task in task_set.tasks
    }
    return DomainEntry(
        source=task_set.source,
        sop_hash=digest(domain.sop.text),
        tools_hash=digest([domain.tools_source, [tool.spec.wire for tool in domain.tools.values()]]),
        tasks_hash=digest(hashes),
        task_hashes=hashes,
    )
