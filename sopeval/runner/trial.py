"""Run one trial and make its record."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from sopeval.core.answers import is_correct
from sopeval.core.errors import innermost
from sopeval.core.records import ScoredTurn, Transcript, Trial, TrialKey, Usage, coverage
from sopeval.core.tools import Toolbox
from sopeval.domain.model import Domain, Task
from sopeval.domain.tasks import TaskSet
from sopeval.domain.tools.environment import FaultyTools
from sopeval.models.base import Model, ModelError, ModelUnusable, Reply, total_cost
from sopeval.runner.agent import Episode, Outcome
from sopeval.runner.modes.registry import Mode
from sopeval.runner.settings import RunSettings


@dataclass(frozen=True)
class Job:
    """All that one trial of an SOP task needs, apart from its models."""

    key: TrialKey
    task_set: TaskSet
    task: Task
    mode: Mode
    settings: RunSettings
    max_tokens: int
    """The cap on each reply of the model under test."""


def default_max_turns(domain: Domain) -> int:
    """Twice what step delivery needs, and ten to spare. Every mode gets the same."""
    steps = domain.sop.steps
    if not any(step.tools for step in steps):  # the SOP does not say which it uses
        return 10 + 2 * (len(steps) + len(domain.tools))
    return 10 + 2 * sum(1 + len(step.tools) for step in steps)


async def run_trial(job: Job, model: Model, executor: Model | None = None) -> tuple[Trial, Transcript]:
    """Raises ModelUnusable. Any other failure of ours or the provider's is recorded as an `error`."""
    domain, settings = job.task_set.domain, job.settings
    tools: Toolbox = job.task_set.tools_for(job.task)
    if settings.faults:
        tools = FaultyTools(tools, settings.faults, f"{settings.seed}/{domain.name}/{job.task.id}")
    episode = Episode(
        model=model.for_domain(domain.name),
        domain=domain,
        inputs=job.task.inputs,
        tools=tools,
        max_turns=settings.max_turns or default_max_turns(domain),
        timeout_s=settings.timeout,
        executor=executor and executor.for_domain(domain.name),
        informal_sop=job.task_set.informal_sop,
    )
    try:
        outcome = await job.mode(episode)
    except Exception as raised:  # one broken trial must not end a batch
        error = innermost(raised)
        if isinstance(error, ModelUnusable):
            raise error from None
        described = str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        outcome = Outcome("error", error=described)
    trial = _record(job, episode, outcome, scripted=model.scripted or episode.model.scripted)
    return trial, Transcript(**job.key._asdict(), conversations=episode.conversations)


def _record(job: Job, episode: Episode, outcome: Outcome, scripted: bool) -> Trial:
    task, replies = job.task, episode.replies
    lengths = [reply.usage.output_tokens for reply in replies if reply.usage.output_tokens is not None]
    return Trial(
        **job.key._asdict(),
        status=outcome.status,
        expected=task.expected,
        answer=outcome.answer,
        correct=is_correct(outcome.answer, task.expected),
        expected_tools=task.expected_tools,
        pa_coverage=coverage(task.expected_tools, (call.name for call in episode.tool_calls)),
        tool_calls=episode.tool_calls,
        usage=Usage.total([reply.usage for reply in replies]),
        cost_usd=total_cost(replies),
        latency_s=round(episode.latency_s, 6),
        error=outcome.error,
        scripted=scripted,
        verified=episode.verified,
        split=task.split,
        winnable=task.winnable,
        turns=len(replies),
        reminded=episode.reminded,
        longest_reply_tokens=max(lengths, default=None),
        max_tokens=job.max_tokens,
        scored_turns=_scored_turns(replies),
        oddities=Counter(name for reply in replies for name in reply.anomalies),
        steps=episode.steps,
        expected_steps=task.expected_steps,
    )


def _scored_turns(replies: Sequence[Reply]) -> list[ScoredTurn] | None:
    if not any(reply.logprobs for reply in replies):
        return None
    turns = []
    for reply in replies:
        sent, written = reply.usage.input_tokens, reply.usage.output_tokens
        tokens = None if sent is None or written is None else sent + written
        turns.append(ScoredTurn(tokens=tokens, logprob=fmean(reply.logprobs) if reply.logprobs else None))
    return turns
