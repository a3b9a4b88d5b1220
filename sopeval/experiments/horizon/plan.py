"""Plan the running-sum experiments for the runner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sopeval.analysis.load import load_trials
from sopeval.core.errors import UsageError
from sopeval.core.records import Transcript, Trial, TrialKey
from sopeval.core.store.manifest import DomainEntry, Manifest, digest
from sopeval.experiments.horizon.dataset import MOST_STEPS, Rollouts, generate_rollouts, read_rollouts
from sopeval.experiments.horizon.running_sum import (
    AfterErrors,
    AllAtOnce,
    Condition,
    Dialogue,
    ManyTurns,
    SumReference,
    Wording,
)
from sopeval.experiments.horizon.settings import HorizonSettings
from sopeval.experiments.horizon.tables_one_turn import bracket, next_probe, probes_of
from sopeval.experiments.measures import SingleTurn, samples_of
from sopeval.models.base import Model, ModelSettings
from sopeval.models.registry import make_model
from sopeval.runner.plan import Plan

DOMAIN = "running_sum"


@dataclass(frozen=True)
class SumWork(Plan):
    settings: HorizonSettings
    rollouts: Rollouts
    conditions: dict[str, dict[str, Condition]]
    """By model, and then by name. Models differ only in the single-turn search."""

    @property
    def models(self) -> Sequence[ModelSettings]:
        return self.settings.models

    def keys(self, model: str) -> Iterator[TrialKey]:
        """A sample's conditions are neighbours, so that a run stopped half way still has fair pairs."""
        for sample in range(self.rollouts.samples):
            for name in self.conditions[model]:
                yield TrialKey(model, DOMAIN, str(sample), name, 0)

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        settings = next(model for model in self.models if model.label == key.model)
        dialogue = Dialogue(key, models[key.model], settings)
        return await self.conditions[key.model][key.mode].run(dialogue, self.rollouts, int(key.task_id))

    async def rehearse(self, domain: str, mode: str) -> list[tuple[float, float]]:
        """One sample is enough, as they differ only in their words."""
        label = self.models[0].label
        trial, _ = await self.run(TrialKey(label, domain, "0", mode, 0), {label: SumReference()})
        return [(trial.usage.input_tokens or 0, trial.usage.output_tokens or 0)]

    def make_model(self, settings: ModelSettings) -> Model:
        return SumReference() if settings.is_reference else make_model(settings)

    def describe(self) -> list[str]:
        settings, rollouts = self.settings, self.rollouts
        source = f"from {settings.dataset}" if rollouts.published else "generated"
        lines = [f"{DOMAIN}: {rollouts.samples} samples, {source}"]
        if settings.experiment == "single-turn":
            return [f"{lines[0]}; probe {max(map(len, self.conditions.values()))} of the search"]
        if rollouts.most_steps < settings.turns * max(settings.keys_per_turn):
            lines.append(
                f"The dataset's rollouts end sooner than --turns asks: after {rollouts.most_steps:,} keys."
            )
        return lines

    def manifest(self) -> Manifest:
        settings, rollouts = self.settings, self.rollouts
        fixed = {"seed"} if settings.experiment in ("self-conditioning", "single-turn") else {"seed", "turns"}
        keys = rollouts.published or range(rollouts.samples)
        hashes = {str(sample): digest([rollouts.dictionary, each]) for sample, each in enumerate(keys)}
        entry = DomainEntry(
            source="from a dataset" if rollouts.published else "generated",
            sop_hash=digest([Wording(2, cot).system({}) for cot in (False, True)]),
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

    def next_probes(self, folder: Path, finished: Sequence[str]) -> "SumWork | None":
        """The next round of the single-turn search, for the models that have finished this one.

        It follows from the folder's records alone, so a search resumes like any run.
        """
        if self.settings.experiment != "single-turn" or not finished:
            return None
        samples, conditions = samples_of(load_trials([folder]), SingleTurn), dict(self.conditions)
        wording = Wording(1, self.settings.cot)
        for model in finished:
            probes = probes_of(
                [s for s in samples if (s.model, s.measures.prompt) == (model, wording.prompt)]
            )
            sizes = [probe.keys for probe in probes if probe.keys <= self.rollouts.most_steps]
            if len(sizes) == len(conditions[model]):  # else an earlier command's probes are filled up first
                passed, failed = bracket(probes)
                sizes += filter(
                    None, [next_probe(passed, failed.keys if failed else None, self.rollouts.most_steps)]
                )
            conditions[model] = _by_name([AllAtOnce(replace(wording, keys_per_turn=size)) for size in sizes])
        return None if conditions == self.conditions else replace(self, conditions=conditions)


def plan_sums(settings: HorizonSettings) -> SumWork:
    if settings.dataset is None:
        rollouts = generate_rollouts(settings.samples, settings.seed)
        if settings.turns * max(settings.keys_per_turn) > MOST_STEPS:
            raise UsageError(
                f"--turns times --keys-per-turn is over {MOST_STEPS:,} steps. Lower one of them."
            )
    else:
        rollouts = read_rollouts(settings.dataset.expanduser(), settings.samples, settings.seed)
    conditions = _by_name(
        [
            each
            for keys in settings.keys_per_turn
            for each in _conditions(settings, rollouts, Wording(keys, settings.cot))
        ]
    )
    return SumWork(settings, rollouts, {model.label: conditions for model in settings.models})


def _conditions(settings: HorizonSettings, rollouts: Rollouts, wording: Wording) -> Sequence[Condition]:
    plain = ManyTurns(wording, settings.turns)
    match settings.experiment:
        case "window":
            return [plain, *(replace(plain, window=window) for window in settings.window)]
        case "vote":
            return [plain, *(replace(plain, votes=votes) for votes in settings.votes)]
        case "single-turn":
            return [AllAtOnce(wording)]
        case "self-conditioning":
            turn = min(settings.turns, math.ceil(rollouts.most_steps / wording.keys_per_turn))
            if turn < 2:
                raise UsageError(
                    "Self-conditioning needs a history: 2 or more --turns, and the keys for them."
                )
            return [
                AfterErrors(wording, 1, 0),
                *(AfterErrors(wording, turn, rate) for rate in settings.error_rate),
            ]
    return [plain]


def _by_name(conditions: Sequence[Condition]) -> dict[str, Condition]:
    return {condition.name: condition for condition in conditions}
