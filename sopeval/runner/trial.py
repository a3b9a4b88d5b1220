"""Run one trial and make its record."""

from collections import Counter

from sopeval.agent.episode import Episode, Outcome
from sopeval.answers import is_correct
from sopeval.models.base import Model, ModelError, ModelUnusable
from sopeval.records import Transcript, Trial, Usage, coverage
from sopeval.runner.plan import Job, Plan
from sopeval.sop.model import Sop


def default_max_turns(sop: Sop) -> int:
    """Twice what step delivery needs, and ten to spare. Every mode gets the same."""
    return 10 + 2 * sum(1 + len(step.tools) for step in sop.steps)


async def run_trial(plan: Plan, job: Job, model: Model) -> tuple[Trial, Transcript]:
    """Raises ModelUnusable. Any other failure of ours or the provider's is recorded as an `error`."""
    domain = job.task_set.domain
    episode = Episode(
        model=model,
        domain=domain,
        inputs=job.task.inputs,
        tools=job.task_set.tools_for(job.task),
        max_turns=plan.settings.max_turns or default_max_turns(domain.sop),
        timeout_s=plan.settings.timeout,
    )
    try:
        outcome = await plan.modes[job.key.mode](episode)
    except Exception as raised:  # one broken trial must not end a batch
        error = _innermost(raised)
        if isinstance(error, ModelUnusable):
            raise error from None
        described = str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        outcome = Outcome("error", error=described)
    return _record(job, episode, outcome), Transcript(
        **job.key._asdict(), conversations=episode.conversations
    )


def _innermost(error: Exception) -> Exception:
    """The MCP client's task groups wrap whatever is raised inside them."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _record(job: Job, episode: Episode, outcome: Outcome) -> Trial:
    task, replies = job.task, episode.replies
    costs = [reply.cost_usd for reply in replies if reply.cost_usd is not None]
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
        cost_usd=sum(costs) if costs and len(costs) == len(replies) else None,
        latency_s=round(episode.latency_s, 6),
        error=outcome.error,
        scripted=episode.model.scripted,
        split=task.split,
        winnable=task.winnable,
        turns=len(replies),
        reminded=episode.reminded,
        longest_reply_tokens=max(lengths, default=None),
        oddities=Counter(name for reply in replies for name in reply.oddities),
        steps=episode.steps,
        expected_steps=task.expected_steps,
    )
