"""The SOP's judgements, for the faithful executor."""

from datetime import date

from sopeval import Facts, Rules

rules = Rules()
TERMS = {("low", "staff"): 365, ("low", "contractor"): 90, ("medium", "staff"): 180}


@rules.output
def training_age(facts: Facts) -> int:
    return (
        date.fromisoformat(facts["today"]) - date.fromisoformat(facts["trained_on"] or facts["hired_on"])
    ).days


@rules.output
def standing(facts: Facts) -> str:
    if facts["approved_by"] != facts["manager"]:
        return "not_approved"
    return "training_due" if facts["training_age"] > 365 else "eligible"


@rules.output
def treated_as(facts: Facts) -> str:
    return "staff" if facts["department"] == "security" else str(facts["contract"])


@rules.output
def days(facts: Facts) -> int:
    return TERMS.get((facts["sensitivity"], facts["treated_as"]), 0)


@rules.output
def reviewer(facts: Facts) -> str:
    return str(min(facts["owners"], key=lambda owner: (owner["open_reviews"], -owner["years"]))["name"])


@rules.output
def in_review(facts: Facts) -> list[str]:
    return [*facts.get("in_review", []), facts["system_id"]]


@rules.output
def is_granted(facts: Facts) -> bool:
    return bool(facts.results("grant_access"))


@rules.output
def held(facts: Facts) -> list[str]:
    return [*facts.get("held", []), *(result["granted"] for result in facts.results("grant_access"))]


@rules.output
def outcome(facts: Facts) -> str:
    if facts["standing"] != "eligible":
        return str(facts["standing"])
    if facts.get("status") == "suspended":
        return "suspended"
    if facts.get("is_granted") is False:
        return "failed"
    return "pending" if facts.get("in_review") else "granted"


@rules.output
def to_revoke(facts: Facts) -> list[str]:
    return list(facts.get("held", [])) if facts["outcome"] in ("suspended", "failed") else []
