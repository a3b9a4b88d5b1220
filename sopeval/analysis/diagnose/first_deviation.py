"""Find the first place where a trial can be seen to leave the SOP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sopeval.analysis.diagnose.cases import in_words
from sopeval.analysis.diagnose.route import Edge, expected_outputs, fitted_route, is_judged, reported_outputs
from sopeval.analysis.rows import CAUSES
from sopeval.core.records import ExpectedStep, ToolCall, Trial
from sopeval.core.values import Json, normalize_name, number, to_text, values_equal
from sopeval.sop.conformance import Conformance, DueCall, Miss, wrong_arguments
from sopeval.sop.graph import END, successor
from sopeval.sop.model import Sop, Step

Fault = Literal["model", "sop", "tools", "unclear"]

CAUSE_WORDS = CAUSES | {
    "wrong_output": "wrong output",
    "wrong_branch": "wrong branch",
    "wrong_rule": "following it misses the label",
    "wrong_result": "a result contradicts the label",
}
_ENDINGS = {
    "no_answer": "stopped",
    "max_turns": "ran out of turns",
    "truncated": "was cut off at the limit of tokens",
    "context_overflow": "overflowed its context",
    "timeout": "ran out of time",
}
_ROUNDING = 0.01
_LONGEST_VALUE = 60


@dataclass(frozen=True)
class Attribution:
    """The step and the party that a failed trial is put down to."""

    step: int | None
    """None where the SOP has no steps, or none that names the tool."""
    fault: Fault
    cause: str
    detail: str
    """What happened in this trial."""
    evidence: str = ""
    """Why the step is blamed, where that was inferred from many trials."""


def first_deviation(sop: Sop | None, trial: Trial) -> Attribution | None:
    """Return a trial's first visible mistake, or None if it did all that can be checked."""
    route = fitted_route(sop, trial) if sop else []
    path = trial.expected_steps or _assumed_path(sop, trial, route)
    missing = Conformance(path, trial.tool_calls).missing_fact
    taken = {edge.step.number: edge for edge in route}
    numbers = [done.step for done in path]
    for visit, (done, following) in enumerate(zip(path, [*numbers[1:], END], strict=False)):
        for call in done.tool_calls:
            if missing and missing[0] == (visit, call):
                return _missed(sop, trial, path, *missing)
            faults = [made.fault for made in trial.tool_calls if made.name == call.name]
            if faults and all(faults):  # an injected fault can leave a call looking successful
                detail = f"{call.name} met an injected {faults[-1]} fault"
                return Attribution(done.step or None, "tools", "failed_call", detail)
        if sop and trial.expected_steps and (edge := taken.get(done.step)):
            if found := _misreported(trial, edge.step, done, visit):
                return found
            # The fitted route has one exit for each step, which can only stand for its last visit.
            if done.step not in numbers[visit + 1 :] and (turn := successor(sop, *edge)) != following:
                return _wrong_branch(trial, done.step, turn, following)
    if trial.status != "ok":
        return _stopped(trial, (numbers[-1] or None) if numbers else None, "before it answered")
    return None


def _assumed_path(sop: Sop | None, trial: Trial, route: list[Edge]) -> list[ExpectedStep]:
    """Return a path for a record that has none: the trial's own route. Step 0 has any tool of no step."""
    due = {step.number: step.required_tools if trial.expected_tools is None else [] for step, _ in route}
    steps = [*(edge.step for edge in route), *(sop.steps if sop else ())]
    for tool in trial.expected_tools or ():
        home = next((step.number for step in steps if tool in (use.name for use in step.tools)), 0)
        due.setdefault(home, []).append(tool)
    return [ExpectedStep(step=n, tool_calls=[ToolCall(name=tool) for tool in due[n]]) for n in sorted(due)]


def _missed(
    sop: Sop | None, trial: Trial, path: Sequence[ExpectedStep], due: DueCall, miss: Miss
) -> Attribution:
    """Explain an expected call whose result the model never saw."""
    step, tool, wanted = path[due.visit].step or None, due.call.name, due.call.arguments
    if miss == "skipped_tool":
        later = {call.name for done in path[due.visit :] for call in done.tool_calls}
        if trial.status != "ok" and later.isdisjoint(call.name for call in trial.tool_calls):
            return _stopped(trial, step, f"before it called {tool}")
        return Attribution(step, "model", miss, f"it did not call {tool}")
    made = [call for call in trial.tool_calls if call.name == tool][-1]
    given = made.arguments
    if miss == "failed_call":
        # An argument that the record does not vouch for may be what the tool refused.
        is_vouched = made.fault or (
            "arguments" in due.call.model_fields_set and given.keys() <= wanted.keys()
        )
        detail = f"{tool} failed: {made.error or 'it gave no reason'}"
        return Attribution(step, "tools" if is_vouched else "unclear", miss, detail)
    name = next(iter(wrong_arguments(made, due.call)), None)
    if name is None:  # its last call was another step's
        return Attribution(step, "model", miss, f"it called {tool} with other arguments")
    passed = f"{name} = {_short(given[name])}" if name in given else f"no {name}"
    detail = f"it called {tool} with {passed}, where {_short(wanted[name])} was due"
    steps = {each.number: each for each in (sop.steps if sop else ())}
    for visit in reversed(range(due.visit)):
        if earlier := steps.get(path[visit].step):
            judged = (normalize_name(output.name) for output in earlier.outputs if is_judged(earlier, output))
            if normalize_name(name) in judged and not reported_outputs(trial, earlier, visit):
                return Attribution(earlier.number, "model", "wrong_output", detail)
    return Attribution(step, "model", miss, detail)


def _misreported(trial: Trial, step: Step, done: ExpectedStep, visit: int) -> Attribution | None:
    reported, due = reported_outputs(trial, step, visit), expected_outputs(trial, step, done)
    for output in step.outputs:
        name = output.name
        # Free text and lists can be reworded and still be right.
        if output.kind in ("text", "list") or name not in reported or name not in due:
            continue
        if not _agree(reported[name], due[name]):
            # With no rules, the value due is from the task table, and the SOP itself may not lead to it.
            fault: Fault = "model" if trial.winnable or output.tool else "unclear"
            detail = f"it reported {name} = {_short(reported[name])}, where {_short(due[name])} was due"
            return Attribution(step.number, fault, "wrong_output", detail)
    return None


def _agree(reported: Json, due: Json) -> bool:
    left, right = number(reported), number(due)
    if left is None or right is None or right == right.to_integral_value():
        return values_equal(reported, due)
    return math.isclose(left, right, rel_tol=_ROUNDING)


def _wrong_branch(trial: Trial, step: int, taken: int, due: int) -> Attribution:
    did = f"went on to step {taken}" if taken else f"finished with {_short(in_words(trial.answer))}"
    detail = f"it {did}, where the SOP {f'goes to step {due}' if due else 'finishes'}"
    return Attribution(step, "model", "wrong_branch", detail)


def _stopped(trial: Trial, step: int | None, when: str) -> Attribution:
    return Attribution(step, "model", "no_answer", f"it {_ENDINGS[trial.status]} {when}")


def _short(value: Json) -> str:
    text = to_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
