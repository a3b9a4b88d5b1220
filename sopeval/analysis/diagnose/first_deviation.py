"""Find the first place where a trial can be seen to leave the SOP."""

import math

from sopeval.analysis.diagnose.attribution import Attribution, Fault, short
from sopeval.analysis.diagnose.breaches import broken_rule, other_breach
from sopeval.analysis.diagnose.cases import in_words
from sopeval.analysis.diagnose.route import Edge, expected_outputs, fitted_route, is_judged, reported_outputs
from sopeval.analysis.report.trace_layout import for_items
from sopeval.core.answers import matches
from sopeval.core.records import ExpectedStep, ToolCall, Trial
from sopeval.core.values import Json, normalize_name, number
from sopeval.sop.conformance import Conformance, DueCall, Miss, wrong_arguments
from sopeval.sop.graph import END, successor, successors
from sopeval.sop.model import Sop, Step

_ENDINGS = {
    "no_answer": "stopped",
    "max_turns": "ran out of turns",
    "truncated": "was cut off at the limit of tokens",
    "context_overflow": "overflowed its context",
    "timeout": "ran out of time",
}
_ROUNDING = 0.01


def first_deviation(sop: Sop | None, trial: Trial, *, regulated: bool = False) -> Attribution | None:
    """Return a trial's first visible mistake, or None if it did all that can be checked.

    Where the SOP is `regulated`, each call is needed as often as the path has it, and a violation counts.
    """
    route = fitted_route(sop, trial) if sop else []
    match = Conformance(trial.expected_steps or _assumed_path(sop, trial, route), trial.tool_calls)
    is_breached = regulated and trial.compliant is False
    missing = match.missing_fact
    if is_breached and trial.expected_steps:
        unmet = (due for due, place in zip(match.due, match.places, strict=True) if place is None)
        missing = next(((due, match.why_short(due)) for due in unmet), None)
    passed, found = _left_path(sop, trial, match, route, missing)
    if not is_breached:
        return found
    if trial.violations:
        first = trial.violations[0]
        since = 1 + max((place for place in match.places[:passed] if place is not None), default=-1)
        # A wrong report comes before the call that it leads to. A tool's failure excuses no violation.
        if not found or found.fault != "model" or first.call < since + (found.cause != "wrong_output"):
            return broken_rule(sop, trial, match, first)
    return found or other_breach(trial, match)


def _left_path(
    sop: Sop | None, trial: Trial, match: Conformance, route: list[Edge], missing: tuple[DueCall, Miss] | None
) -> tuple[int, Attribution | None]:
    """Return how many of the expected calls come before the trial leaves its path, and how it leaves it."""
    taken = {edge.step.number: edge for edge in route}
    numbers, passed = [done.step for done in match.path], 0
    for visit, (done, following) in enumerate(zip(match.path, [*numbers[1:], END], strict=False)):
        for call in done.tool_calls:
            if missing and missing[0] is match.due[passed]:
                return passed, _missed(sop, trial, match, *missing)
            faults = [made.fault for made in trial.tool_calls if made.name == call.name]
            if faults and all(faults):  # an injected fault can leave a call looking successful
                detail = f"{call.name} met an injected {faults[-1]} fault"
                return passed, Attribution(done.step or None, "tools", "failed_call", detail)
            passed += 1
        if not (sop and trial.expected_steps and 0 < done.step <= len(sop.steps)):
            continue
        edge = taken.get(done.step)
        if (edge or sop.repeats_steps) and (
            found := _misreported(trial, sop.steps[done.step - 1], done, visit)
        ):
            return passed, found
        # The fitted route has one exit for each step, which can only stand for its last visit.
        if edge and done.step not in numbers[visit + 1 :] and following not in successors(sop, *edge):
            turn = successor(sop, *edge)
            # The calls of other visits are evidence for any exit, so in a loop only a wrong answer shows one.
            if not sop.repeats_steps or (trial.correct is False and END in (turn, following)):
                return passed, _wrong_branch(trial, done.step, turn, following)
    if trial.status != "ok":
        return passed, _stopped(trial, (numbers[-1] or None) if numbers else None, "before it answered")
    return passed, None


def _assumed_path(sop: Sop | None, trial: Trial, route: list[Edge]) -> list[ExpectedStep]:
    """Return a path for a record that has none: the trial's own route. Step 0 has any tool of no step."""
    due = {step.number: step.required_tools if trial.expected_tools is None else [] for step, _ in route}
    steps = [*(edge.step for edge in route), *(sop.steps if sop else ())]
    for tool in trial.expected_tools or ():
        home = next((step.number for step in steps if tool in step.named_tools), 0)
        due.setdefault(home, []).append(tool)
    return [ExpectedStep(step=n, tool_calls=[ToolCall(name=tool) for tool in due[n]]) for n in sorted(due)]


def _missed(sop: Sop | None, trial: Trial, match: Conformance, due: DueCall, miss: Miss) -> Attribution:
    """Explain an expected call whose result the model never saw."""
    path = match.path
    step, tool, wanted = path[due.visit].step or None, due.call.name, due.call.arguments
    if miss == "skipped_tool":
        return _skipped(trial, match, due)
    tries = [(place, call) for place, call in enumerate(trial.tool_calls) if call.name == tool]
    made = ([call for place, call in tries if place not in match.places] or [call for _, call in tries])[-1]
    given = made.arguments
    if miss == "failed_call":
        # An argument that the record does not vouch for may be what the tool refused.
        is_vouched = made.fault or (
            "arguments" in due.call.model_fields_set and given.keys() <= wanted.keys()
        )
        detail = f"{tool} failed: {made.error or 'it gave no reason'}"
        detail = f"{tool} failed" if trial.withheld else detail
        return Attribution(step, "tools" if is_vouched else "unclear", miss, detail)
    name = next(iter(wrong_arguments(made, due.call)), None)
    if name is None or trial.withheld:  # its last call was another step's
        return Attribution(step, "model", miss, f"it called {tool} with other arguments")
    passed = f"{name} = {short(given[name])}" if name in given else f"no {name}"
    detail = f"it called {tool} with {passed}, where {short(wanted[name])} was due"
    steps = {each.number: each for each in (sop.steps if sop else ())}
    for visit in reversed(range(due.visit)):
        if earlier := steps.get(path[visit].step):
            judged = (normalize_name(output.name) for output in earlier.outputs if is_judged(earlier, output))
            if normalize_name(name) in judged and not reported_outputs(trial, earlier, visit):
                return Attribution(earlier.number, "model", "wrong_output", detail)
    return Attribution(step, "model", miss, detail)


def _skipped(trial: Trial, match: Conformance, due: DueCall) -> Attribution:
    done, tool = match.path[due.visit], due.call.name
    step, what = done.step or None, tool + for_items(done.items)
    met = [each for each, place in zip(match.due, match.places, strict=True) if place is not None]
    before = [each.visit for each in met if each.visit < due.visit and each.call.name == tool]
    rounds = [match.path[visit] for visit in before if match.path[visit].step == done.step]
    what += " again" if any(each.items == done.items for each in rounds) else ""
    later = {call.name for each in match.path[due.visit :] for call in each.tool_calls}
    if rounds:
        went_on = any(each.visit > due.visit for each in met)
    else:
        went_on = not later.isdisjoint(call.name for call in trial.tool_calls)
    if trial.status != "ok" and not went_on:
        return _stopped(trial, step, f"before it called {what}")
    is_left = rounds and not any(each.visit > due.visit and each.call.name == tool for each in met)
    return Attribution(step, "model", "left_loop" if is_left else "skipped_tool", f"it did not call {what}")


def _misreported(trial: Trial, step: Step, done: ExpectedStep, visit: int) -> Attribution | None:
    reported, due = reported_outputs(trial, step, visit), expected_outputs(trial, step, done)
    for output in step.outputs:
        name = output.name
        # Free text and lists can be reworded and still be right.
        if output.kind in ("text", "list") or name not in reported or name not in due:
            continue
        if not _agree(reported[name], due[name], output.kind):
            # With no rules, the value due is from the task table, and the SOP itself may not lead to it.
            fault: Fault = "model" if trial.winnable or output.tool else "unclear"
            detail = f"it reported {name} = {short(reported[name])}, where {short(due[name])} was due"
            return Attribution(step.number, fault, "wrong_output", detail)
    return None


def _agree(reported: Json, due: Json, kind: str) -> bool:
    left, right = number(reported), number(due)
    if left is None or right is None or right == right.to_integral_value():
        return matches(reported, due, kind)
    return math.isclose(left, right, rel_tol=_ROUNDING)


def _wrong_branch(trial: Trial, step: int, taken: int, due: int) -> Attribution:
    answer = "its answer" if trial.withheld else short(in_words(trial.answer))
    did = f"went on to step {taken}" if taken else f"finished with {answer}"
    detail = f"it {did}, where the SOP {f'goes to step {due}' if due else 'finishes'}"
    return Attribution(step, "model", "wrong_branch", detail)


def _stopped(trial: Trial, step: int | None, when: str) -> Attribution:
    return Attribution(step, "model", "no_answer", f"it {_ENDINGS[trial.status]} {when}")
