"""Grade a logged conversation about one of a domain's tasks, as a trial is graded."""

import re
from dataclasses import replace

from sopeval.core.answers import pick_fields, read_answer
from sopeval.core.errors import UsageError
from sopeval.core.records import SUBMIT_ANSWER, ToolCall, Trial, TrialKey, result_hash
from sopeval.core.values import Json, normalize_name, values_equal
from sopeval.domain.loader import load_domains
from sopeval.domain.model import Task
from sopeval.domain.tasks import Selection, load_tasks
from sopeval.logs.conversations import Conversation
from sopeval.logs.messages import said_by
from sopeval.runner.trial import grade
from sopeval.sop.conformance import MISSES, fulfils
from sopeval.sop.follower import Finding, Judgement, step_line
from sopeval.sop.model import Sop
from sopeval.sop.rule_monitor import has_arguments


class Grader:
    """A domain's tasks. An SOP with steps takes the place of the domain's, and Rules alone add to it."""

    def __init__(self, name: str, sop: Sop | None, selection: Selection | None) -> None:
        domain, *others = load_domains([name])
        if others:
            raise UsageError("--domain: a log is checked against one domain. Name one.")
        if sop and not sop.steps:
            rules = {rule.text: rule for rule in (*domain.sop.rules, *sop.rules)}
            sop = replace(domain.sop, rules=tuple(rules.values()))
        self.domain = replace(domain, sop=sop) if sop else domain
        self._tasks = {task.id: task for task in load_tasks(self.domain, selection or Selection()).tasks}

    def grade(self, conversation: Conversation, followed: Judgement) -> tuple[Judgement, bool | None] | None:
        """Return the judgement and whether the answer was right, or None if it cannot be graded."""
        trajectory, task = conversation.trajectory, self._task(conversation)
        if task is None or not conversation.is_whole or not all(map(has_arguments, trajectory.calls)):
            return None
        calls = [
            call if call.result is None else call.model_copy(update={"result_hash": result_hash(call.result)})
            for call in trajectory.calls
        ]
        answer = trajectory.answer or self._answer(conversation)
        done = trajectory.model_copy(update={"inputs": task.inputs, "calls": calls, "answer": answer})
        trial = grade(TrialKey("log", self.domain.name, task.id, "log", 0), self.domain, task, done)
        correct = trial.correct if answer or not conversation.events else None
        # Where the task's path is unknown, or a result was not logged, the log's own results say more.
        if trial.compliant is None or (followed.undecided and any(c.ok and c.result is None for c in calls)):
            return followed, correct
        due = [
            (step_line(self.domain.sop.steps[step.step - 1], call.name), call)
            for step in trial.expected_steps or ()
            for call in step.tool_calls
        ]
        found = [Finding(v.rule, v.call, v.tool) for v in trial.violations or ()]
        if not found and not trial.compliant:
            found = [_breach(trial, due)]
        if conversation.fields.get("state_ok") is False and not found:
            found = [Finding("Leave the state that a faithful executor leaves.", None, None)]
        applied = {line for line in followed.applied if not line.startswith("Step ")}
        return Judgement(
            found, (), applied.union((line for line, _ in due), (f.rule for f in found))
        ), correct

    def _task(self, conversation: Conversation) -> Task | None:
        """Return the task that the fields, the first message or a call names, if the inputs are its own."""
        fields, trajectory, column = (
            conversation.fields,
            conversation.trajectory,
            self.domain.config.id_column,
        )
        if "task_id" in fields and "sop_version" not in fields:
            names = [fields["task_id"]]
        else:
            opening = "".join(said_by("user", conversation.events)[:1])
            words = {
                w for w in re.findall(r"\w[\w-]*", opening) if w in self._tasks and re.search(r"\d\D|\D\d", w)
            }
            names = [trajectory.inputs.get(column), *(words if len(words) == 1 else ()), fields.get("id")]
            names = [name for name in names if isinstance(name, str) or name is names[0]]
            names += (call.arguments.get(column) for call in trajectory.calls)
        task = next((self._tasks[str(name)] for name in names if str(name) in self._tasks), None)
        if task is None or not values_equal(fields.get("expected", task.expected), task.expected):
            return None
        given = {normalize_name(name): value for name, value in trajectory.inputs.items()}
        is_own = all(
            values_equal(given.get(normalize_name(n), value), value) for n, value in task.inputs.items()
        )
        return task if is_own else None

    def _answer(self, conversation: Conversation) -> dict[str, Json] | None:
        names = list(self.domain.sop.answer_fields)
        for call in reversed(conversation.trajectory.calls):
            if call.name == SUBMIT_ANSWER:
                return pick_fields(call.arguments, names)
        return read_answer("".join(said_by("assistant", conversation.events)[-1:]), names) or None


def _breach(trial: Trial, due: list[tuple[str, ToolCall]]) -> Finding:
    """Return the first expected call that no call of its own meets."""
    free = dict(enumerate(trial.tool_calls))
    for line, expected in due:
        if (place := next((i for i, call in free.items() if fulfils(call, expected)), None)) is None:
            tried = next((i for i, call in free.items() if call.name == expected.name), None)
            return Finding(line, tried, expected.name)
        del free[place]
    why = next((words for miss, words in MISSES.items() if miss == trial.breach), trial.breach)
    return Finding(f"Follow the task's path ({why}).", None, None)
