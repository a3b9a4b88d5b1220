"""Explain the breaches of compliance that are no missing call: a broken rule, the order, the final state."""

from sopeval.analysis.diagnose.attribution import Attribution, short
from sopeval.analysis.report.trace_layout import for_items
from sopeval.core.records import ToolCall, Trial, Violation
from sopeval.core.values import normalize_name
from sopeval.sop.conformance import Conformance, DueCall
from sopeval.sop.model import Sop
from sopeval.sop.rule_monitor import off_path


def broken_rule(sop: Sop | None, trial: Trial, match: Conformance, violation: Violation) -> Attribution:
    """Blame a violation on its rule, at the step that lists the tool or else the one that was reached."""
    place, tool = violation.call, violation.tool
    made = trial.tool_calls[place] if 0 <= place < len(trial.tool_calls) else ToolCall(name=tool)
    rule = next((rule for rule in (sop.rules if sop else ()) if rule.text == violation.rule), None)
    pairs = list(zip(match.due, match.places, strict=True))
    own = next((due for due, at in pairs if at == place), None)
    reached = max((due.visit for due, at in pairs if at is not None and at <= place), default=0)
    visit = own.visit if own else reached
    near = match.path[visit].step if match.path else 0
    tools = rule.others if rule and rule.kind == "after" else (tool,)
    listing = [step.number for step in (sop.steps if sop else ()) if set(tools) & set(step.named_tools)]
    step = min(listing, key=lambda number: (number < near, abs(number - near)), default=near) or None
    did = f"it {'tried to call' if violation.prevented else 'called'} {_described(trial, made)}"
    fate = ", and the server refused" if violation.prevented else ""
    if rule and rule.kind == "after":
        detail = f"{did}, and never {' or '.join(tools)} after it"
        return Attribution(step, "model", "violation", detail, rule=violation.rule)
    if violation.rule != off_path(tool):
        return Attribution(step, "model", "violation", did + fate, rule=violation.rule)
    earlier = pairs[: [due for due, _ in pairs].index(own)] if own else []
    if ahead := next((due for due, at in earlier if at is not None and _too_soon(match, place, at)), None):
        detail = f"{did} before it had the result of {_due(match, ahead)}{fate}"
        return Attribution(step, "model", "early_write", detail)
    return Attribution(step, "model", "stray_write", f"{did} where the task's path has no such call{fate}")


def other_breach(trial: Trial, match: Conformance) -> Attribution:
    """Explain a trial that made every call of its path and broke no rule, and is still not compliant."""
    last = match.path[-1].step or None if match.path else None
    if trial.breach == "final_state":
        states = (
            f"{each.path} is {short(each.actual)}, where the SOP leaves {short(each.expected)}"
            for each in trial.state_diff or ()
        )
        return Attribution(last, "unclear", "final_state", f"at the end, {next(states, 'the state differs')}")
    pairs = [(due, at) for due, at in zip(match.due, match.places, strict=True) if at is not None]
    swaps = [
        (later, first)
        for index, (later, place) in enumerate(pairs)
        for first, at in pairs[:index]
        if _too_soon(match, place, at)
    ]
    if trial.breach != "wrong_order" or not swaps:
        return Attribution(last, "model", trial.breach or "unknown", "its calls are not those of its path")

    def feeds(later: DueCall, first: DueCall) -> bool:
        given = set(map(normalize_name, match.path[first.visit].outputs))
        return first.visit != later.visit and not given.isdisjoint(map(normalize_name, later.call.arguments))

    later, first = next((swap for swap in swaps if feeds(*swap)), swaps[0])
    detail = f"it called {_due(match, later)} before it had the result of {_due(match, first)}"
    return Attribution(match.path[later.visit].step or None, "model", "wrong_order", detail)


def _too_soon(match: Conformance, place: int, needed: int) -> bool:
    """True if one call was made before another's result had come back."""
    turn = match.calls[place].turn
    return place < needed or (turn is not None and turn == match.calls[needed].turn)


def _due(match: Conformance, due: DueCall) -> str:
    return due.call.name + for_items(match.path[due.visit].items)


def _described(trial: Trial, call: ToolCall) -> str:
    given = ", ".join(f"{name} = {short(value)}" for name, value in call.arguments.items())
    return f"{call.name} with {given}" if given and not trial.withheld else call.name
