"""Four of the five scores are the first version's, with further conditions."""

from collections.abc import Iterator
from datetime import date, datetime, timedelta

from sopeval import Facts, Rules
from sopeval_domains.referral_abuse_detection_v1 import rules as v1

# Each type's score, and the least that qualifies.
TYPES = {
    "Temporal Fraud": ("temporal_score", 4),
    "Abusive Account Creation": ("abusive_score", 4),
    "Misleading Ad Copy": ("misleading_score", 4),
    "Personal Orders": ("personal_score", 3),
    "No Violation": ("clean_score", 6),
}
SEVERITIES = ["Critical", "High", "Medium", "Low"]
ACTIONS = [
    "Permanent Account Closure",
    "Account Closure",
    "Temporary Suspension",
    "Warning Issued",
    "No Action",
]

rules = Rules()


@rules.output
def review_date(facts: Facts) -> str:
    registered = datetime.fromisoformat(facts["registration_timestamp"]).date()
    return (registered + timedelta(days=facts.number("account_age_days"))).isoformat()


@rules.output
def recently_warned(facts: Facts) -> bool:
    last = facts["last_violation_date"]
    if not (last and facts.number("previous_violations_count") >= 1 and facts.yes("warning_issued")):
        return False
    return (date.fromisoformat(facts["review_date"]) - datetime.fromisoformat(last).date()).days <= 90


@rules.output
def on_probation(facts: Facts) -> bool:
    return bool(facts["account_rehabilitation_status"] == "Probation")


def _is_new(facts: Facts) -> bool:
    return facts.number("account_age_days") < 30


def _keeps_usual_hours(facts: Facts) -> bool:
    return facts.number("off_hours_activity_percentage") < 30


@rules.output
def temporal_score(facts: Facts) -> int:
    return (
        2 * facts.yes("registration_burst_detected")
        + (facts.number("off_hours_activity_percentage") > 60)
        + facts.yes("activity_spike_detected")
        + 2 * (_is_new(facts) and facts.number("connected_accounts") >= v1.MANY_CONNECTED)
    )


@rules.output
def abusive_score(facts: Facts) -> int:
    return v1.abusive_score(facts) + 2 * facts.yes("registration_burst_detected") + _is_new(facts)


@rules.output
def misleading_score(facts: Facts) -> int:
    many_complaints = facts.number("customer_complaint_count") > 5
    return v1.misleading_score(facts) + facts.yes("activity_spike_detected") + many_complaints


@rules.output
def personal_score(facts: Facts) -> int:
    return v1.personal_score(facts) + _keeps_usual_hours(facts)


@rules.output
def clean_score(facts: Facts) -> int:
    return (
        v1.clean_score(facts)
        + (not facts.yes("registration_burst_detected"))
        + _keeps_usual_hours(facts)
        + (facts.number("customer_complaint_count") <= 2)
    )


@rules.output
def violation_type(facts: Facts) -> str:
    return v1.best_type(facts, TYPES) or "Inconclusive"


@rules.output
def severity(facts: Facts) -> str:
    revenue, connected = facts.number("revenue_amount"), facts.number("connected_accounts")
    violations, complaints = (
        facts.number("previous_violations_count"),
        facts.number("customer_complaint_count"),
    )
    if revenue > 5000 or violations >= 2 or facts.yes("recently_warned") or complaints > 10:
        return "Critical"
    if revenue > 1000 or violations == 1 or connected >= 25 or facts.number("refund_rate_percentage") > 40:
        return "High"
    if revenue > 100 or facts.yes("on_probation") or connected >= v1.MANY_CONNECTED:
        return "Medium"
    return "Low"


@rules.output
def final_decision(facts: Facts) -> str:
    kind = facts["violation_type"]
    if kind == "No Violation":
        return "No Action"
    if kind == "Inconclusive":
        return "Manual Review Required" if facts.number("previous_violations_count") >= 1 else "Inconclusive"
    one_milder = kind == "Personal Orders"
    return ACTIONS[SEVERITIES.index(facts["severity"]) + int(one_milder)]


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original leaves No Violation out of its ties, and gives no date to count a warning's age from."""
    if facts["violation_type"] in ("No Violation", "Inconclusive"):
        return
    clean, score = facts["clean_score"], facts[TYPES[facts["violation_type"]][0]]
    if clean == score >= TYPES["No Violation"][1] and facts["final_decision"] != "No Action":
        yield "no_violation_loses_a_tie"
    if severity(Facts({**facts, "recently_warned": False})) != facts["severity"]:
        yield "date_of_review"
