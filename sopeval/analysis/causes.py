"""Give each trial that lacks the right answer one cause."""

from collections.abc import Sequence

from sopeval.analysis.trials import Record
from sopeval.sop.conformance import MISSES, Call, missing_fact

# In the order in which they are looked for.
CAUSES: dict[str, str] = {
    "benchmark_defect": "benchmark defect",
    "no_answer": "no answer",
    **{str(miss): words for miss, words in MISSES.items() if miss != "wrong_order"},
    "wrong_decision": "wrong decision",
    "unknown": "unknown",
}


def cause(record: Record, steps: Sequence[Sequence[Call]] | None) -> str | None:
    """None for a correct trial or an error. `steps` has the expected calls of each step, if known."""
    status, calls = record["status"], record["tool_calls"]
    if record["correct"] or status == "error":
        return None
    if record.get("winnable") is False:
        return "benchmark_defect"
    if status != "ok":
        return "no_answer"
    if steps is not None:
        return missing_fact(steps, calls) or "wrong_decision"
    skipped = set(record["expected_tools"] or ()) - {call["name"] for call in calls}
    return "skipped_tool" if skipped else "unknown"
