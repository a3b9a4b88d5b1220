"""The settings of `sopeval horizon`, and the plan of the running-sum experiments."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sopeval.analysis.load import load_trials
from sopeval.core.errors import UsageError
from sopeval.core.records import Transcript, Trial, TrialKey
from sopeval.core.store.manifest import DomainEntry, Manifest, digest
from sopeval.experiments.horizon.dataset import MOST_STEPS, SumDataset, generate_dataset, read_dataset
from sopeval.experiments.horizon.running_sum import (
    Dialogue,
    ErrorHistoryCondition,
    MultiTurnCondition,
    SingleTurnCondition,
    SumCondition,
    SumPrompt,
    SumReference,
)
from sopeval.experiments.horizon.tables_one_turn import Probe, next_probe
from sopeval.experiments.measures import SingleTurn, read_measured
from sopeval.models.base import Model, ModelSettings
from sopeval.models.registry import make_model
from sopeval.runner.plan import Plan
from sopeval.runner.progress import RunState
from sopeval.runner.settings import BatchOptions

DOMAIN = "running_sum"
Experiment = Literal["length", "self-conditioning", "window", "vote", "single-turn", "sop"]
_Steps = Annotated[int, Field(gt=0, le=MOST_STEPS)]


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


@dataclass(frozen=True)
class SumPlan(Plan):
    """The trials of a running-sum experiment: each sample under each condition."""

    settings: HorizonSettings
    dataset: SumDataset
    conditions: dict[str, dict[str, SumCondition]]
    """By model, and then by name. Models differ only in the single-turn search."""

    @property
    def models(self) -> Sequence[ModelSettings]:
        return self.settings.models

    def keys(self, model: str) -> Iterator[TrialKey]:
        """Yield the trials to run, sample by sample, so that a stopped run still has fair pairs."""
        for sample in range(self.dataset.samples):
            for name in self.conditions[model]:
                yield TrialKey(model, DOMAIN, str(sample), name, 0)

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        settings = next(model for model in self.models if model.label == key.model)
        dialogue = Dialogue(key, models[key.model], settings)
        return await self.conditions[key.model][key.mode].run(dialogue, self.dataset, int(key.task_id))

    async def rehearse(self, domain: str, mode: str) -> list[tuple[float, float]]:
        """Return the input and output tokens of one sample. Samples differ only in their words."""
        label = self.models[0].label
        trial, _ = await self.run(TrialKey(label, domain, "0", mode, 0), {label: SumReference()})
        return [(trial.usage.input_tokens or 0, trial.usage.output_tokens or 0)]

    def make_model(self, settings: ModelSettings) -> Model:
        return SumReference() if settings.is_reference else make_model(settings)

    def describe(self) -> list[str]:
        settings, dataset = self.settings, self.dataset
        source = f"from {settings.dataset}" if dataset.published else "generated"
        lines = [f"{DOMAIN}: {dataset.samples} samples, {source}"]
        if settings.experiment == "single-turn":
            return [f"{lines[0]}; probe {max(map(len, self.conditions.values()))} of the search"]
        if dataset.most_steps < settings.turns * max(settings.keys_per_turn):
            lines.append(
                f"The dataset's rollouts end sooner than --turns asks: after {dataset.most_steps:,} keys."
            )
        return lines

    def manifest(self) -> Manifest:
        settings, dataset = self.settings, self.dataset
        turns_may_change = settings.experiment in ("self-conditioning", "single-turn")
        fixed = {"seed"} if turns_may_change else {"seed", "turns"}
        keys = dataset.published or range(dataset.samples)
        hashes = {str(sample): digest([dataset.dictionary, each]) for sample, each in enumerate(keys)}
        entry = DomainEntry(
            source="from a dataset" if dataset.published else "generated",
            sop_hash=digest([SumPrompt(2, cot).system({}) for cot in (False, True)]),
            tools_hash=digest([]),
            tasks_hash=digest(hashes),
            task_hashes=hashes,
        )
        return Manifest(
            settings=settings.model_dump(mode="json"),
            conditions=settings.model_dump(include=fixed),
            models={model.label: model.conditions for model in self.models},
            modes=list({name: None for conditions in self.conditions.values() for name in conditions}),
            domains={DOMAIN: entry},
        )

    def next_probes(self, folder: Path, state: RunState) -> "SumPlan | None":
        """Return the plan of the single-turn search's next round, or None if the search is over.

        Only models with no trial left advance. The plan follows from the folder's records alone, so a
        search resumes like any run.
        """
        finished = [model for model in state.queues if model not in state.unfinished]
        if self.settings.experiment != "single-turn" or not finished:
            return None
        samples, conditions = read_measured(load_trials([folder]), SingleTurn), dict(self.conditions)
        prompt = SumPrompt(1, self.settings.cot)
        for model in finished:
            own = [s for s in samples if (s.model, s.measures.prompt) == (model, prompt.style)]
            probes = Probe.split(own, "keys")
            sizes = [probe.keys for probe in probes if probe.keys <= self.dataset.most_steps]
            following = next_probe(probes, self.dataset.most_steps)
            # The probes of an earlier command are filled up before a new one is added.
            if following and len(sizes) == len(conditions[model]):
                sizes.append(following)
            conditions[model] = _by_name(
                [SingleTurnCondition(replace(prompt, keys_per_turn=size)) for size in sizes]
            )
        return None if conditions == self.conditions else replace(self, conditions=conditions)


def plan_sums(settings: HorizonSettings) -> SumPlan:
    """Return the plan of a running-sum experiment, on a generated or a published dataset."""
    if settings.dataset is None:
        dataset = generate_dataset(settings.samples, settings.seed)
        if settings.turns * max(settings.keys_per_turn) > MOST_STEPS:
            raise UsageError(
                f"--turns times --keys-per-turn is over {MOST_STEPS:,} steps. Lower one of them."
            )
    else:
        dataset = read_dataset(settings.dataset.expanduser(), settings.samples, settings.seed)
    prompts = [SumPrompt(keys, settings.cot) for keys in settings.keys_per_turn]
    conditions = _by_name([each for prompt in prompts for each in _conditions(settings, dataset, prompt)])
    return SumPlan(settings, dataset, {model.label: conditions for model in settings.models})


def _conditions(settings: HorizonSettings, dataset: SumDataset, prompt: SumPrompt) -> Sequence[SumCondition]:
    plain = MultiTurnCondition(prompt, settings.turns)
    match settings.experiment:
        case "window":
            return [plain, *(replace(plain, window=window) for window in settings.window)]
        case "vote":
            return [plain, *(replace(plain, votes=votes) for votes in settings.votes)]
        case "single-turn":
            return [SingleTurnCondition(prompt)]
        case "self-conditioning":
            turn = min(settings.turns, math.ceil(dataset.most_steps / prompt.keys_per_turn))
            if turn < 2:
                raise UsageError(
                    "Self-conditioning needs a history: 2 or more --turns, and the keys for them."
                )
            return [
                ErrorHistoryCondition(prompt, 1, 0),
                *(ErrorHistoryCondition(prompt, turn, rate) for rate in settings.error_rate),
            ]
    return [plain]


def _by_name(conditions: Sequence[SumCondition]) -> dict[str, SumCondition]:
    return {condition.name: condition for condition in conditions}
