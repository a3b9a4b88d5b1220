"""Modes that put a whole SOP in the system prompt."""

from sopeval.agent.episode import Episode, Outcome
from sopeval.agent.loop import converse
from sopeval.files.text import read_text
from sopeval.modes import wording
from sopeval.sop.parser import LARGEST_SOP


async def prompt(episode: Episode) -> Outcome:
    return await _follow(episode, episode.domain.sop.text)


async def prompt_meta(episode: Episode) -> Outcome:
    return await _follow(episode, wording.CONDUCT, episode.domain.sop.text)


async def plain(episode: Episode) -> Outcome:
    return await _follow(episode, _informal(episode))


async def plain_tools(episode: Episode) -> Outcome:
    return await _follow(episode, _informal(episode), wording.tool_list(episode.tools.specs))


async def _follow(episode: Episode, *parts: str) -> Outcome:
    system = "\n\n".join([wording.role(episode.domain.sop), *parts])
    return await converse(episode, episode.open(system, wording.CARRY_OUT))


def _informal(episode: Episode) -> str:
    assert episode.informal_sop is not None  # find_modes has seen to it
    return read_text(episode.informal_sop, LARGEST_SOP).strip()
