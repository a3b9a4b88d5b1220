"""The model that rewrites steps, where it is not the one under test."""

import asyncio

from sopeval.errors import UsageError
from sopeval.models.base import LOCAL_PREFIX, ModelSettings, ModelUnusable
from sopeval.models.registry import make_model
from sopeval.store.spend import Spend

_OWN_FLAGS = {"--model": "--reviser", "--base-url": "--reviser-url", "--price": "--reviser-price"}


def in_own_flags(problem: Exception) -> UsageError:
    """A model's complaint, naming the reviser's flags."""
    message = str(problem)
    for flag, own in _OWN_FLAGS.items():
        message = message.replace(flag, own)
    return UsageError(message)


def check_starts(reviser: ModelSettings) -> None:
    """A mistyped reviser would otherwise show only once the original's trials were paid for."""

    async def start() -> None:
        model = make_model(reviser)
        try:
            await model.start()
        finally:
            await model.close()

    try:
        asyncio.run(start())
    except (ModelUnusable, UsageError) as problem:
        raise in_own_flags(problem) from None


def check_priced(reviser: ModelSettings, spend: Spend) -> None:
    """The runner learns that a model has no price from its first trial, and a round is only one."""
    runs_here = reviser.base_url is None and reviser.name.startswith(LOCAL_PREFIX)
    if spend.replies and not spend.priced and not runs_here:
        raise UsageError(
            f"--max-cost has no price to go by for the reviser {reviser.name}. "
            "Give --reviser-price IN,OUT, or leave out --max-cost."
        )
