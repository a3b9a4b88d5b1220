"""Find the first place where a trial can be seen to leave the SOP."""

import math
from dataclasses import dataclass
from typing import Literal

from sopeval.analysis.diagnose.attempt import Attempt, in_words
from sopeval.analysis.diagnose.route import Leg, fitted_route, is_judged, number_after
from sopeval.analysis.rows import CAUSES
from sopeval.core.values import Json, normalize_name, number, to_text, values_equal
from sopeval.sop.conformance import Call, missing_fact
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
    step: int | None
    """None where the SOP has no steps, or none that names the tool."""
    fault: Fault
    cause: str
    detail: str
    """What happened in this trial."""
    evidence: str = ""
    """Why the step is blamed, where that was inferred from many trials."""


def first_deviation(sop: Sop | None, attempt: Attempt) -> Attribution | None:
    """None if the trial did all that can be checked, and still gave the wrong answer."""
    route = fitted_route(sop, attempt) if sop else []
    due = _due_calls(sop, attempt, route)
    miss = missing_fact([calls for _, calls in due], attempt.calls)
    taken = {leg.step.number: leg for leg in route}
    for place, (step_number, calls) in enumerate(due):
        for call in calls:
            if miss and missing_fact([[call]], attempt.calls):
                later = [each for _, planned in due[place:] for each in planned]
                return _missed(sop, attempt, step_number, call, miss, later)
            if injected := _spoiled(call, attempt):
                return Attribution(
                    step_number, "tools", "failed_call", f"{call['name']} met an injected {injected} fault"
                )
        if sop and step_number in taken and step_number in attempt.faithful:
            following = due[place + 1][0] if place + 1 < len(due) else 0
            leg = taken[step_number]
            if blame := _misreported(attempt, leg.step) or _wrong_branch(sop, attempt, leg, following or 0):
                return blame
    if attempt.record["status"] != "ok":
        return _stopped(attempt, due[-1][0] if due else None, "before it answered")
    return None


def _due_calls(sop: Sop | None, attempt: Attempt, route: list[Leg]) -> list[tuple[int | None, list[Call]]]:
    """Each step's calls. Where the right path is unknown, a trial is held to the one that it chose."""
    if attempt.faithful:
        return [(step_number, step["tool_calls"]) for step_number, step in attempt.faithful.items()]
    expected = attempt.record["expected_tools"]
    due: dict[int | None, list[Call]] = {leg.step.number: [] for leg in route}
    if expected is None:
        return [(step.number, [{"name": tool} for tool in step.required_tools]) for step, _ in route]
    steps = [*(leg.step for leg in route), *(sop.steps if sop else ())]
    for tool in expected:
        home = next((step.number for step in steps if tool in (use.name for use in step.tools)), None)
        due.setdefault(home, []).append({"name": tool})
    return sorted(due.items(), key=lambda item: item[0] or 0)


def _missed(
    sop: Sop | None, attempt: Attempt, step: int | None, due: Call, miss: str, later: list[Call]
) -> Attribution:
    tool = due["name"]
    if miss == "skipped_tool":
        went_on = {call["name"] for call in later} & {call["name"] for call in attempt.calls}
        if attempt.record["status"] != "ok" and not went_on:
            return _stopped(attempt, step, f"before it called {tool}")
        return Attribution(step, "model", miss, f"it did not call {tool}")
    made = [call for call in attempt.calls if call["name"] == tool][-1]
    given, wanted = _arguments(made), _arguments(due)
    if miss == "failed_call":
        # An argument that the record does not vouch for may be what the tool refused.
        is_vouched = made.get("fault") or ("arguments" in due and given.keys() <= wanted.keys())
        detail = f"{tool} failed: {made.get('error') or 'it gave no reason'}"
        return Attribution(step, "tools" if is_vouched else "unclear", miss, detail)
    name = next((name for name, value in wanted.items() if not values_equal(given.get(name), value)), None)
    if name is None:  # its last call was another step's
        return Attribution(step, "model", miss, f"it called {tool} with other arguments")
    passed = f"{name} = {_short(given[name])}" if name in given else f"no {name}"
    detail = f"it called {tool} with {passed}, where {_short(wanted[name])} was due"
    for earlier in reversed(sop.steps[: step - 1] if sop and step else ()):
        judged = (normalize_name(output.name) for output in earlier.outputs if is_judged(earlier, output))
        if (
            earlier.number in attempt.faithful
            and normalize_name(name) in judged
            and not attempt.reported(earlier)
        ):
            return Attribution(earlier.number, "model", "wrong_output", detail)
    return Attribution(step, "model", miss, detail)


def _arguments(call: Call) -> dict[str, Json]:
    arguments = call.get("arguments")
    return arguments if isinstance(arguments, dict) else {}


def _spoiled(due: Call, attempt: Attempt) -> str | None:
    """An injected fault can leave a call looking successful."""
    faults = [call.get("fault") for call in attempt.calls if call["name"] == due["name"]]
    return str(faults[-1]) if faults and all(faults) else None


def _misreported(attempt: Attempt, step: Step) -> Attribution | None:
    reported, due = attempt.reported(step), attempt.faithful_outputs(step)
    for output in step.outputs:
        name = output.name
        # Free text and lists can be reworded and still be right.
        if output.kind in ("text", "list") or name not in reported or name not in due:
            continue
        if not _agree(reported[name], due[name]):
            # With no rules, the value due is from the task table, and the SOP itself may not lead to it.
            fault: Fault = "model" if attempt.winnable or output.tool else "unclear"
            detail = f"it reported {name} = {_short(reported[name])}, where {_short(due[name])} was due"
            return Attribution(step.number, fault, "wrong_output", detail)
    return None


def _agree(reported: Json, due: Json) -> bool:
    left, right = number(reported), number(due)
    if left is None or right is None or right == right.to_integral_value():
        return values_equal(reported, due)
    return math.isclose(left, right, rel_tol=_ROUNDING)


def _wrong_branch(sop: Sop, attempt: Attempt, leg: Leg, due: int) -> Attribution | None:
    taken = number_after(sop, *leg)
    if taken == due:
        return None
    did = f"went on to step {taken}" if taken else f"finished with {_short(in_words(attempt.answer))}"
    detail = f"it {did}, where the SOP {f'goes to step {due}' if due else 'finishes'}"
    return Attribution(leg.step.number, "model", "wrong_branch", detail)


def _stopped(attempt: Attempt, step: int | None, when: str) -> Attribution:
    return Attribution(step, "model", "no_answer", f"it {_ENDINGS[attempt.record['status']]} {when}")


def _short(value: Json) -> str:
    text = to_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
