"""The two kinds of batch in an optimization. Both go through the runner into one folder, under one budget."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sopeval.core.records import Message, Status, Transcript, Trial, TrialKey, Usage
from sopeval.core.store.manifest import Manifest
from sopeval.core.values import Json
from sopeval.experiments.optimize.splice import Refused
from sopeval.models.base import (
    ContextOverflow,
    Model,
    ModelError,
    ModelSettings,
    ModelUnusable,
    Reply,
    Sampling,
    total_cost,
)
from sopeval.runner.plan import Plan, SopPlan
from sopeval.runner.trial import default_max_turns
from sopeval.sop.model import Sop

REVISION = "revision"
_TRIES = 3
# At 0, a round that follows a refused one would get the same replies.
_TEMPERATURE = 0.7


def round_id(number: int) -> str:
    return f"round-{number}"


@dataclass(frozen=True)
class Scoring(Plan):
    """Versions of an SOP on one split. Each is recorded as a mode, so that lifts between them are paired.

    Only the text that the model is given differs. Labels, expected tools and limits stay the original's.
    """

    plan: SopPlan
    versions: Mapping[str, Sop]
    conditions: Mapping[str, Json]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `_plans`, which would come back as the original."""
        return Scoring, (self.plan, self.versions, self.conditions)

    @property
    def models(self) -> Sequence[ModelSettings]:
        return self.plan.models

    def keys(self, model: str) -> Iterator[TrialKey]:
        return (key._replace(mode=name) for key in self.plan.keys(model) for name in self.versions)

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        return await self._plans[key.mode].run(key, models)

    def make_model(self, settings: ModelSettings) -> Model:
        return self.plan.make_model(settings)

    def manifest(self) -> Manifest:
        manifest = self.plan.manifest()
        conditions = manifest.conditions | dict(self.conditions)
        return manifest.model_copy(update={"modes": list(self.versions), "conditions": conditions})

    @cached_property
    def _plans(self) -> dict[str, SopPlan]:
        (tasks,), (mode,), settings = self.plan.task_sets, self.plan.modes.values(), self.plan.settings
        turns = settings.max_turns or default_max_turns(tasks.domain)
        settings = settings.model_copy(update={"max_turns": turns})
        return {
            name: SopPlan(settings, {name: mode}, [replace(tasks, domain=replace(tasks.domain, sop=sop))])
            for name, sop in self.versions.items()
        }


@dataclass(frozen=True)
class Revising(Plan):
    """One round's conversation with the reviser. It is recorded as a trial, so it is paid for only once."""

    reviser: ModelSettings
    domain: str
    round: int
    step: int
    messages: Sequence[Message]
    accept: Callable[[str], str]
    """Turns a reply into the text of the revised file, or raises Refused."""
    folder_manifest: Manifest

    @property
    def models(self) -> Sequence[ModelSettings]:
        return [self.reviser]

    def keys(self, model: str) -> Iterator[TrialKey]:
        yield TrialKey(model, self.domain, round_id(self.round), REVISION, 0)

    def manifest(self) -> Manifest:
        models = {self.reviser.label: self.reviser.conditions}
        return self.folder_manifest.model_copy(update={"models": models})

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        messages, began = list(self.messages), time.perf_counter()
        replies: list[Reply] = []
        status: Status = "ok"
        text = refusal = error = None
        try:
            text = await self._converse(models[key.model], messages, replies)
        except Refused as problem:
            refusal = str(problem)
        except ContextOverflow:
            status, refusal = "context_overflow", "The traces do not fit in the reviser's context."
        except ModelUnusable:
            raise
        except ModelError as problem:
            status, error = "error", str(problem)
        trial = Trial(
            **key._asdict(),
            status=status,
            error=error,
            expected={},
            answer=None,
            correct=text is not None,
            expected_tools=None,
            pa_coverage=None,
            tool_calls=[],
            usage=Usage.total([reply.usage for reply in replies]),
            cost_usd=total_cost(replies),
            latency_s=round(time.perf_counter() - began - sum(reply.waited_s for reply in replies), 6),
            turns=len(replies),
            experiment=REVISION,
            measures={"step": self.step, "sop": text, "refusal": refusal},
        )
        return trial, Transcript(**key._asdict(), conversations=[messages])

    async def _converse(self, model: Model, messages: list[Message], replies: list[Reply]) -> str:
        temperature = _TEMPERATURE if self.reviser.temperature == 0 else None
        while True:
            sampling = Sampling(temperature, seed=self.round * _TRIES + len(replies))
            replies.append(reply := await model.complete(messages, [], sampling))
            messages.append({"role": "assistant", "content": reply.text or "(nothing)"})
            try:
                if reply.truncated:
                    raise Refused("The reply was cut off at the limit of tokens. Write less.")
                return self.accept(reply.text)
            except Refused as problem:
                if len(replies) == _TRIES:
                    raise
                messages.append({"role": "user", "content": f"{problem} Write step {self.step} again."})
