"""The modes that the study compares."""

from sopeval.agent.episode import Episode, Outcome
from sopeval.agent.loop import converse
from sopeval.modes import wording
from sopeval.steps.run import SopRun
from sopeval.steps.server import connect, make_server


async def whole_prompt(episode: Episode) -> Outcome:
    """The whole SOP is in the system prompt."""
    sop = episode.domain.sop
    messages = episode.open(f"{wording.role(sop)}\n\n{sop.text}", wording.START_AT_STEP_1)
    return await converse(episode, messages, episode.tools)


async def step_by_step(episode: Episode) -> Outcome:
    """An MCP server releases each step once the one before is reported."""
    sop = episode.domain.sop
    run = SopRun(sop, episode.tools)
    episode.steps = run.steps
    system = "\n\n".join([wording.role(sop), wording.FETCH_STEPS, wording.CONDUCT])
    async with connect(make_server(run)) as tools:
        return await converse(episode, episode.open(system, wording.start_with_run_sop(sop)), tools)
