"""The `skill` mode: the SOP is one Agent Skill among several, and the model must choose to load it."""

from collections.abc import Mapping, Sequence
from html import escape
from random import Random

from sopeval.core.errors import BadCall
from sopeval.core.records import LOAD_SKILL
from sopeval.core.tools import Toolbox, ToolResult, ToolSpec
from sopeval.core.values import Json, normalize_name, to_text
from sopeval.domain.skills import Skill, as_skill, other_skills
from sopeval.runner.agent import AnyAnswer, Episode, Outcome, converse
from sopeval.runner.modes import prompts

OTHER_SKILLS, MOST_OTHER_SKILLS = 7, 15
_LOAD = ToolSpec(
    name=LOAD_SKILL,
    description="Get a skill's instructions.",
    parameters={"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
)


async def skill(episode: Episode, others: int = OTHER_SKILLS) -> Outcome:
    domain = episode.domain
    own = as_skill(domain.sop, domain.config.description)
    skills = [own, *other_skills(own, others)]
    Random(to_text(episode.inputs)).shuffle(
        skills
    )  # so that its place says nothing, and a twin's is the same
    listing = "".join(
        f"<skill>\n<name>{each.name}</name>\n<description>{escape(each.description, quote=False)}"
        "</description>\n</skill>\n"
        for each in skills
    )
    system = f"{prompts.SKILL_ROLE}\n\n<available_skills>\n{listing}</available_skills>"
    loader = _SkillLoader(AnyAnswer(episode.tools, domain.sop), skills)
    episode.mode_tools, episode.skills_loaded = {LOAD_SKILL}, loader.loaded
    try:
        return await converse(episode, episode.open(system, prompts.CARRY_OUT_TASK), loader)
    finally:
        episode.right_skill = own.name in loader.loaded


class _SkillLoader:
    """Adds `load_skill` to a Toolbox."""

    def __init__(self, tools: Toolbox, skills: Sequence[Skill]) -> None:
        self.specs = [_LOAD, *tools.specs]
        self.loaded: list[str] = []
        self._tools, self._skills = tools, {normalize_name(each.name): each for each in skills}

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if name != LOAD_SKILL:
            return await self._tools.call(name, arguments)
        if (found := self._skills.get(normalize_name(to_text(arguments.get("name"))))) is None:
            names = ", ".join(each.name for each in self._skills.values())
            return ToolResult.failure(BadCall(f"There is no such skill. Give one of these as name: {names}."))
        self.loaded += [] if found.name in self.loaded else [found.name]
        return ToolResult(found.sop.text)
