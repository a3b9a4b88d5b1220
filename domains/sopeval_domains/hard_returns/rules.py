"""The SOP's judgements, for the faithful executor."""

from datetime import date

from sopeval import Facts, Rules

rules = Rules()
SCHEDULE_A = {"electronics": 15, "furniture": 20}


@rules.output
def days_since_delivery(facts: Facts) -> int:
    since = date.fromisoformat(facts["today"]) - date.fromisoformat(
        facts["delivered_on"] or facts["shipped_on"]
    )
    return since.days if facts["delivered_on"] else since.days - 5


@rules.output
def standing(facts: Facts) -> str:
    if facts["buyer_id"] != facts["requester_id"]:
        return "not_buyer"
    window = 60 if facts["tier"] == "gold" else 30
    return "too_late" if facts["days_since_delivery"] > window else "eligible"


@rules.output
def amount(facts: Facts) -> float:
    if facts["condition"] == "damaged":
        return facts.number("price")
    fee = SCHEDULE_A.get(facts["category"], 10) if facts["condition"] == "opened" else 0
    return 0 if facts.yes("final_sale") else facts.number("price") * (100 - fee) / 100


@rules.output
def is_paid(facts: Facts) -> bool:
    return bool(facts.results("refund_item"))


@rules.output
def paid_so_far(facts: Facts) -> float:
    return float(facts.get("paid_so_far", 0)) + (facts.number("amount") if facts.yes("is_paid") else 0)


@rules.output
def outcome(facts: Facts) -> str:
    if facts["standing"] != "eligible":
        return str(facts["standing"])
    if facts.get("is_disputed"):
        return "disputed"
    return {True: "refunded", False: "payment_failed", None: "nothing_due"}[facts.get("is_paid")]


@rules.output
def refund_total(facts: Facts) -> float:
    return facts.number("paid_so_far") if facts["outcome"] == "refunded" else 0
