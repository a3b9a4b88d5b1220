from collections.abc import Iterator

from sopeval import Facts, Rules

rules = Rules()


@rules.output
def final_decision(facts: Facts) -> str:
    (ruling,) = facts.results("determineFinalDecision")
    if ruling != "no_ruling":
        return str(ruling)
    severity = facts.number("content_severity_index")
    if severity < 35:
        return "allowed"
    if severity <= 70:
        return "warning"
    return "removed" if severity < 85 else "user_banned"


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original's cut-offs are for a final score that it gives no formula for."""
    if facts.results("determineFinalDecision") == ["no_ruling"]:
        yield "severity_cut_offs"
