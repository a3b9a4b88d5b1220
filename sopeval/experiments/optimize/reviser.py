"""The model that rewrites steps, where it is not the one under test."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sopeval.analysis.diagnose.attempt import Attempt, in_words
from sopeval.analysis.diagnose.first_deviation import CAUSE_WORDS
from sopeval.analysis.diagnose.ranking import Cause
from sopeval.core.errors import UsageError
from sopeval.core.records import Message
from sopeval.core.store.spend import Spend
from sopeval.core.values import to_text
from sopeval.domain.model import Domain
from sopeval.experiments.optimize.guards import TaskNames
from sopeval.models.base import LOCAL_PREFIX, ModelSettings, ModelUnusable
from sopeval.models.registry import make_model
from sopeval.sop.model import Sop, Step

_OWN_FLAGS = {"--model": "--reviser", "--base-url": "--reviser-url", "--price": "--reviser-price"}


def in_own_flags(problem: Exception) -> UsageError:
    """A model's complaint, naming the reviser's flags."""
    message = str(problem)
    for flag, own in _OWN_FLAGS.items():
        message = message.replace(flag, own)
    return UsageError(message)


def check_starts(reviser: ModelSettings) -> None:
    """A mistyped reviser would otherwise show only once the original's trials were paid for."""

    if reviser.is_reference:
        return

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


_ROLE = (
    "You improve a standard operating procedure (SOP) that an AI agent follows with tools. "
    "You rewrite the step at which the agent's trials go wrong."
)
_RULES = (
    "Write each constraint as a bullet with MUST or MUST NOT. Write general rules, and name no task. "
    "Keep the tools and the answer's labels. The blocks Tools, Expected Output and Next stay as they are "
    "unless you write them again. Reply with the new step and nothing else."
)
_LONGEST_SOP = 12_000
_LONGEST_VALUE = 400
_MOST_CALLS = 12


@dataclass(frozen=True)
class Evidence:
    causes: Sequence[Cause]
    traces: Sequence[Attempt]
    tried: Sequence[str]
    """Earlier rewrites of the step that did not win."""


def briefing(domain: Domain, sop: Sop, step: Step, evidence: Evidence, held_out: TaskNames) -> list[Message]:
    lines = list(_findings(evidence.causes))
    for number, attempt in enumerate(evidence.traces, 1):
        lines += _trace(number, attempt)
    # A dev trial can come upon another task's row, through a guessed id or a tool that lists them.
    safe = [line for line in lines if not held_out.are_in(line)]
    specs = [domain.tools[use.name].spec for use in step.tools if use.name in domain.tools]
    parts = [
        f"The SOP:\n\n{sop.text if len(sop.text) <= _LONGEST_SOP else _outline(sop)}",
        *(f"The tool {s.name}: {s.description}\nIts arguments: {to_text(s.parameters)}" for s in specs),
        "\n".join([f"What goes wrong at step {step.number}:", *safe]),
        *(f"This rewrite was tried, and did no better:\n\n{text}" for text in evidence.tried),
        f"The step as it is now:\n\n{step.text}",
        f"Rewrite step {step.number} so that these failures stop: mend the rule that is wrong, "
        f"or add a constraint that prevents the mistake. {_RULES} "
        f"Start with:\n\n### {step.number}. {step.title}\n**Constraints:**",
    ]
    return [{"role": "system", "content": _ROLE}, {"role": "user", "content": "\n\n".join(parts)}]


def _outline(sop: Sop) -> str:
    return "\n".join(
        [sop.preamble[:_LONGEST_SOP], *(f"### {step.number}. {step.title}" for step in sop.steps)]
    )


def _findings(causes: Sequence[Cause]) -> Iterator[str]:
    for cause in causes:
        yield f"- {CAUSE_WORDS[cause.cause]}, in {cause.trials} of the trials."
        yield from (f"  {text}" for text in cause.evidence)
        yield from dict.fromkeys(f"  - In one, {example.detail}." for example in cause.examples)


def _trace(number: int, attempt: Attempt) -> Iterator[str]:
    inputs, exchanges = attempt.transcript()
    yield f"\nFailed trial {number}:"
    yield from (f"- {name}: {value[:_LONGEST_VALUE]}" for name, value in inputs.items())
    for exchange in exchanges[-_MOST_CALLS:]:
        call, result = (text[:_LONGEST_VALUE] for text in (exchange.arguments, to_text(exchange.result)))
        yield f"- The agent called {exchange.tool} with {call}, and got {result}"
    yield f"- It answered {in_words(attempt.answer)}. The right answer is {in_words(attempt.label)}."
