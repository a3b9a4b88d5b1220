"""Plan knowing against doing for the runner: an ordinary run, with two more trials of each task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sopeval.core.files import read_text
from sopeval.core.records import Transcript, Trial, TrialKey
from sopeval.experiments.knowing.plan_calls import PlanCallsProbe
from sopeval.experiments.knowing.reference import KnowingReference
from sopeval.experiments.knowing.state_answer import StateAnswerProbe
from sopeval.models.base import Model, ModelSettings
from sopeval.runner.plan import SopPlan, make_plan
from sopeval.runner.settings import RunSettings
from sopeval.runner.trial import Job, run_trial
from sopeval.sop.parser import LARGEST_SOP

_PROBES: dict[str, type[StateAnswerProbe | PlanCallsProbe]] = {
    "knowing-say": StateAnswerProbe,
    "knowing-plan": PlanCallsProbe,
}


@dataclass(frozen=True)
class KnowingPlan(SopPlan):
    """An ordinary run, in which each task also gets a trial of each probe."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_probes, (SopPlan(self.settings, self.modes, self.task_sets),)

    def keys(self, model: str) -> Iterator[TrialKey]:
        for task, executions in groupby(super().keys(model), lambda key: key._replace(mode="")):
            yield from (task._replace(mode=probe) for probe in _PROBES)
            yield from executions

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        if key.mode not in _PROBES:
            return await super().run(key, models)
        task_set, task = self._tasks[key.domain, key.task_id]
        sop, informal = task_set.domain.sop, task_set.informal_sop
        text = read_text(informal, LARGEST_SOP).strip() if informal and not sop.steps else sop.text
        probe = _PROBES[key.mode](text, task.expected_steps or [])
        cap = next(model.output_cap for model in self.models if model.label == key.model)
        trial, transcript = await run_trial(
            Job(key, task_set, task, probe, self.settings, cap), models[key.model]
        )
        trial.experiment, trial.measures = probe.measures.experiment, probe.measures.model_dump()
        return trial, transcript

    def make_model(self, settings: ModelSettings) -> Model:
        model = super().make_model(settings)
        return KnowingReference([task_set.domain for task_set in self.task_sets]) if model.scripted else model


def plan_knowing(settings: RunSettings) -> KnowingPlan:
    """Return the plan of `sopeval knowing`."""
    return _with_probes(make_plan(settings))


def _with_probes(plan: SopPlan) -> KnowingPlan:
    return KnowingPlan(plan.settings, plan.modes, plan.task_sets)
