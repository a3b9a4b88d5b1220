"""The SOP's judgements, for the faithful executor."""

from sopeval import Facts, Rules

rules = Rules()
FACTORS = {1: 1, 2: 2, 3: 4}


@rules.output
def is_approved(facts: Facts) -> bool:
    return facts["approver"] not in (None, facts["author"])


@rules.output
def error_limit(facts: Facts) -> float:
    return facts.number("budget_left") * FACTORS[facts["tier"]]


@rules.output
def plan(facts: Facts) -> list[str]:
    behind = [host for host in facts["hosts"] if host["running"] != facts["version"]]
    behind.sort(key=lambda host: (host["role"] == "primary", host["load"], -host["uptime_days"]))
    return [host["name"] for host in behind]


@rules.output
def must_pause(facts: Facts) -> bool:
    return facts.yes("frozen") and facts["kind"] != "security"


@rules.output
def changed(facts: Facts) -> list[str]:
    return [*facts.get("changed", []), facts["host"]]


@rules.output
def is_healthy(facts: Facts) -> bool:
    return facts["error_rate"] is not None and facts.number("error_rate") <= facts.number("error_limit")


@rules.output
def outcome(facts: Facts) -> str:
    if not facts.yes("is_approved"):
        return "not_approved"
    if facts.get("must_pause"):
        return "paused"
    return {True: "deployed", False: "rolled_back", None: "up_to_date"}[facts.get("is_healthy")]


@rules.output
def to_undo(facts: Facts) -> list[str]:
    return list(facts["changed"]) if facts["outcome"] == "rolled_back" else []


@rules.output
def hosts_changed(facts: Facts) -> int:
    return len(facts.get("changed", []))
