"""`mcp-scoped`: each verified step in a fresh context. The harness, not the model, fetches the steps."""

import json
from collections.abc import Mapping

from sopeval.agent.episode import Episode, Outcome
from sopeval.agent.loop import Guide, converse, tell
from sopeval.modes import wording
from sopeval.records import REPORT_STEP, RUN_SOP, SUBMIT_ANSWER, Message
from sopeval.steps.scoped import ScopedRun
from sopeval.steps.server import connect, make_server
from sopeval.steps.specs import report_spec, submit_spec
from sopeval.task_message import write_facts
from sopeval.tools.tool import ToolSpec
from sopeval.tools.toolbox import Toolbox, ToolResult
from sopeval.values import Json, to_text


async def mcp_scoped(episode: Episode) -> Outcome:
    domain, episode.verified = episode.domain, True
    run = ScopedRun(domain.sop, episode.tools, episode.inputs, domain.config.id_column)
    episode.steps = run.steps
    async with connect(make_server(run)) as server:
        scope = _Scope(episode, run, server)
        await scope.report("")
        return await converse(episode, scope.fresh_context(), scope, scope)


class _Scope(Guide):
    """The Toolbox and the Guide of one trial: it shows the model only what the open step needs."""

    def __init__(self, episode: Episode, run: ScopedRun, server: Toolbox) -> None:
        self._episode = episode
        self._run = run
        self._server = server
        self._by_name = {spec.name: spec for spec in server.specs}
        self._shown: int | None = 0  # the step in the model's context
        self._reply: dict[str, Json] = {}

    @property
    def specs(self) -> list[ToolSpec]:
        """A step's tools first. The means to close it come once they have been called."""
        run = self._run
        if run.due is None:
            return [submit_spec(run.sop)]
        tools = [self._by_name[name] for name in run.offered]
        if run.check.pending:
            return tools
        wanted = run.check.wanted
        return [*tools, submit_spec(run.sop, wanted) if run.at_last_step else report_spec(wanted)]

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        if self._run.due not in (self._shown, None):  # the rest of a turn whose report was accepted
            return ToolResult.failure(f"Step {self._shown} is closed, and the next has not been shown yet.")
        if name == REPORT_STEP:
            return await self.report(to_text(arguments.get("step_output") or dict(arguments)))
        result = await self._server.call(name, arguments)
        if name == RUN_SOP and result.ok:
            self._reply = json.loads(result.text)
        return result

    async def report(self, step_output: str) -> ToolResult:
        step = len(self._run.sop.steps) if self._shown is None else self._shown
        return await self.call(
            RUN_SOP, {"sop_name": self._run.sop.name, "current_step": step, "step_output": step_output}
        )

    def fresh_context(self) -> list[Message]:
        run, self._shown = self._run, self._run.due
        parts = [write_facts(self._reply["facts"]), self._reply["instruction"], self._order()]
        system = f"{wording.scoped_role(run.sop)}\n\n{run.sop.preamble}".strip()
        return self._episode.open(system, "\n\n".join(filter(None, parts)))

    def _order(self) -> str:
        run = self._run
        if run.due is None:
            return wording.call_now([SUBMIT_ANSWER])
        if pending := run.check.pending:
            return wording.call_now(pending)
        return wording.call_when_done(self._closing) if run.offered else wording.call_now([self._closing])

    @property
    def _closing(self) -> str:
        return SUBMIT_ANSWER if self._run.at_last_step else REPORT_STEP

    async def on_prose(self, text: str, messages: list[Message]) -> bool:
        """Words that hold the step's outputs are as good as a call to report them."""
        run = self._run
        if not run.due or run.at_last_step or not run.check.reads_as_report(text):
            return False
        if not (result := await self.report(text)).ok:
            tell(messages, result.error or "")
        return True

    async def after_turn(self, messages: list[Message]) -> list[Message] | Outcome:
        run = self._run
        if run.due == self._shown and run.can_close:
            await self.report("{}")
        if run.failure:
            return Outcome("no_answer", error=run.failure)
        if run.due != self._shown:
            return self.fresh_context()
        if run.due and messages[-1]["role"] == "tool":  # left unprompted, a small model retells the result
            pending = run.check.pending
            tell(messages, wording.call_now(pending) if pending else wording.call_unless_more(self._closing))
        return messages
