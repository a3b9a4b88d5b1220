"""The place where trials run: this process, or each worker of a cluster."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from sopeval.core.errors import UsageError
from sopeval.core.records import Transcript, Trial, TrialKey
from sopeval.core.store.spend import Event
from sopeval.models.base import Model, ModelSettings, ModelUnusable, Prices
from sopeval.models.cost import Meter, Metered
from sopeval.models.remote import RemoteModel, tool_call_warning
from sopeval.runner.plan import Plan


@dataclass(frozen=True)
class ModelInfo:
    """What the runner must know of a model that may live in another process."""

    remote: bool
    most_at_once: int | None
    prices: Prices | None


class Backend(Protocol):
    @property
    def model_info(self) -> Mapping[str, ModelInfo]: ...

    async def run(self, key: TrialKey) -> tuple[Trial, Transcript]: ...

    async def preflight(self, label: str) -> str | None: ...


@dataclass(frozen=True)
class LocalBackend:
    plan: Plan
    models: Mapping[str, Model]
    model_info: Mapping[str, ModelInfo]

    async def run(self, key: TrialKey) -> tuple[Trial, Transcript]:
        return await self.plan.run(key, self.models)

    async def preflight(self, label: str) -> str | None:
        model = self.models[label]
        return await tool_call_warning(model) if isinstance(model, RemoteModel) else None


def models_by_label(plan: Plan) -> dict[str, ModelSettings]:
    found: dict[str, ModelSettings] = {}
    for settings in (*plan.models, *(helper for helper in plan.helpers if helper not in plan.models)):
        if settings.label in found:
            raise UsageError(f"Two models would be recorded as {settings.label!r}. Give one an `alias`.")
        found[settings.label] = settings
    return found


@asynccontextmanager
async def start_local(
    plan: Plan, labels: Collection[str], note: Callable[[Event], None], backends: int = 1
) -> AsyncIterator[LocalBackend]:
    """Start the models with these labels, or raise UsageError. The `backends` share each rate limit."""
    async with AsyncExitStack() as stack:
        models: dict[str, Model] = {}
        model_info = {}
        for label, settings in models_by_label(plan).items():
            if label not in labels:
                continue
            rates = settings.model_dump(
                include={"requests_per_minute", "tokens_per_minute"}, exclude_none=True
            )
            model = plan.make_model(
                settings.model_copy(update={n: rate / backends for n, rate in rates.items()})
            )
            stack.push_async_callback(model.close)
            meter = Meter(settings, note, model.list_prices)
            if isinstance(model, RemoteModel):
                model.meter = meter
            models[label] = model if isinstance(model, RemoteModel) else Metered(model, meter)
            prices = settings.prices or model.list_prices
            model_info[label] = ModelInfo(isinstance(model, RemoteModel), model.most_at_once, prices)
        # Every start ends before any model is closed, so that one failure is the only one shown.
        for problem in await asyncio.gather(*(m.start() for m in models.values()), return_exceptions=True):
            if problem is not None:
                raise UsageError(str(problem)) if isinstance(problem, ModelUnusable) else problem
        yield LocalBackend(plan, models, model_info)
