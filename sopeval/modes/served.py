"""Modes in which the model fetches each step from an MCP server, in one growing conversation."""

from sopeval.agent.episode import Episode, Outcome
from sopeval.agent.loop import Guide, converse
from sopeval.modes import wording
from sopeval.records import Message
from sopeval.steps.run import LookaheadRun, SopRun
from sopeval.steps.server import connect, make_server
from sopeval.steps.verified import VerifiedRun


async def mcp(episode: Episode) -> Outcome:
    return await _fetch_steps(episode, SopRun(episode.domain.sop, episode.tools))


async def mcp_lookahead(episode: Episode) -> Outcome:
    return await _fetch_steps(episode, LookaheadRun(episode.domain.sop, episode.tools))


async def mcp_verified(episode: Episode) -> Outcome:
    domain, episode.verified = episode.domain, True
    run = VerifiedRun(domain.sop, episode.tools, episode.inputs, domain.config.id_column)
    return await _fetch_steps(episode, run)


async def _fetch_steps(episode: Episode, run: SopRun) -> Outcome:
    episode.steps = run.steps
    system = "\n\n".join([wording.role(run.sop), wording.FETCH_STEPS, wording.CONDUCT])
    messages = episode.open(system, wording.start_with_run_sop(run.sop))
    async with connect(make_server(run)) as tools:
        return await converse(episode, messages, tools, _UntilRefused(run))


class _UntilRefused(Guide):
    def __init__(self, run: SopRun) -> None:
        self._run = run

    async def after_turn(self, messages: list[Message]) -> list[Message] | Outcome:
        return Outcome("no_answer", error=self._run.failure) if self._run.failure else messages
