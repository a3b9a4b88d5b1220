"""The SOP's judgements, for the faithful executor."""

from datetime import date

from sopeval import Facts, Rules

rules = Rules()
BENEFITS = {
    "basic": {"meal": 30, "hotel": 120, "fare": 200, "excess": 100},
    "plus": {"meal": 60, "hotel": 250, "fare": 400, "excess": 50},
}


@rules.output
def filing_days(facts: Facts) -> int:
    return (date.fromisoformat(facts["filed_on"]) - date.fromisoformat(facts["incident_on"])).days


@rules.output
def is_late(facts: Facts) -> bool:
    return bool(facts["filing_days"] > 28 and facts["cause"] != "illness")


@rules.output
def covered(facts: Facts) -> int:
    counts = facts["dated"] is not None and facts["in_name_of"] == facts["policyholder"]
    most = BENEFITS[facts["plan"]][facts["kind"]]
    return int(facts.get("covered", 0)) + (min(int(facts["total"]), most) if counts else 0)


@rules.output
def amount(facts: Facts) -> int:
    excess = 0 if facts["cause"] == "illness" else BENEFITS[facts["plan"]]["excess"]
    return max(0, int(facts.get("covered", 0)) - excess)


@rules.output
def adjuster(facts: Facts) -> str:
    return str(min(facts["adjusters"], key=lambda each: (each["open_claims"], -each["grade"]))["name"])


@rules.output
def is_paid(facts: Facts) -> bool:
    return bool(facts.results("pay_claim"))


@rules.output
def outcome(facts: Facts) -> str:
    if facts.yes("is_late") or not facts["amount"]:
        return "late" if facts.yes("is_late") else "nothing_due"
    if "adjuster" in facts:
        return "referred"
    return {True: "paid", False: "payment_failed", None: "held"}[facts.get("is_paid")]


@rules.output
def assessed(facts: Facts) -> int:
    return int(facts.get("amount", 0))
