"""Plan the generated SOPs for the runner. Their trials are ordinary ones, which also note the SOP's shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sopeval.domain.tasks import load_tasks
from sopeval.errors import UsageError
from sopeval.horizon.chain import chain_domain
from sopeval.horizon.settings import HorizonSettings
from sopeval.models.base import Model
from sopeval.modes.registry import INFORMAL, find_modes
from sopeval.records import Transcript, Trial, TrialKey
from sopeval.runner.plan import Plan
from sopeval.runner.settings import BatchOptions, RunSettings
from sopeval.store.manifest import Manifest
from sopeval.values import Json


@dataclass(frozen=True)
class ChainPlan(Plan):
    asked: HorizonSettings
    shapes: dict[str, dict[str, Json]]

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_chains, (self.asked,)

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        trial, transcript = await super().run(key, models)
        trial.measures = self.shapes[key.domain]
        return trial, transcript

    def manifest(self) -> Manifest:
        return super().manifest().model_copy(update={"settings": self.asked.model_dump(mode="json")})


def plan_chains(asked: HorizonSettings) -> ChainPlan:
    if informal := [mode for mode in asked.mode if mode in INFORMAL]:
        raise UsageError(f"A generated SOP has no informal text. Leave out --mode {informal[0]}.")
    settings = RunSettings(
        **asked.model_dump(include=set(BatchOptions.model_fields)),
        models=asked.models,
        modes=list(asked.mode),
        tasks="generated",
        limit=asked.samples,
        seed=asked.seed,
    )
    task_sets, shapes = [], {}
    for steps in sorted(set(asked.steps)):
        for branching in sorted(set(asked.branching)):
            domain = chain_domain(steps, branching, asked.seed)
            task_sets.append(load_tasks(domain, settings.selection))
            shapes[domain.name] = {"sop_steps": steps, "branching": branching}
    return ChainPlan(settings, find_modes(settings.modes, task_sets), task_sets, asked, shapes)
