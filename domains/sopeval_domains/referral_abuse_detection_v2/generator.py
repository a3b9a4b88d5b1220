"""Each task starts from its label, and so from a kind of conduct and a severity.

One factor alone reaches that severity, so a mistake about it changes the answer. Traits that earn the kind
are drawn next, as in the first version, with no code from the rules.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import product
from random import Random

from sopeval.authoring import deck, serials
from sopeval_domains.referral_abuse_detection_v1 import generator as v1
from sopeval_domains.referral_abuse_detection_v1.generator import (
    ABUSIVE,
    CLEAN,
    MISLEADING,
    PERSONAL,
    UNCLEAR,
)

TEMPORAL = "temporal"
LOW, MEDIUM, HIGH, CRITICAL = SEVERITIES = range(4)
GRAVE = [TEMPORAL, ABUSIVE, MISLEADING]
CASES: dict[str, list[tuple[str, int]]] = {
    "Permanent Account Closure": [*product(GRAVE, [CRITICAL])],
    "Account Closure": [*product(GRAVE, [HIGH]), (PERSONAL, CRITICAL)],
    "Temporary Suspension": [*product(GRAVE, [MEDIUM]), (PERSONAL, HIGH)],
    "Warning Issued": [*product(GRAVE, [LOW]), (PERSONAL, MEDIUM)],
    "No Action": [*product([CLEAN], SEVERITIES), (PERSONAL, LOW)],
    "Manual Review Required": [*product([UNCLEAR], [HIGH, CRITICAL])],
    "Inconclusive": [*product([UNCLEAR], SEVERITIES)],
}

# The range of each figure at each severity that it can cause. Cents and tenths of a percent.
REVENUE = {
    LOW: (100, 100_00),
    MEDIUM: (100_01, 1000_00),
    HIGH: (1000_01, 5000_00),
    CRITICAL: (5000_01, 9000_00),
}
REFUNDS = {LOW: (0, 400), HIGH: (401, 750)}
MANY_LINKS = {MEDIUM: (15, 24), HIGH: (25, 40)}
MANY_COMPLAINTS = {LOW: (6, 10), CRITICAL: (11, 18)}
# Earlier violations, days since the last one, and whether it drew a warning.
HISTORY = {
    LOW: [(0, 0, False), (0, 0, False), (0, 0, True)],
    HIGH: [(1, 91, True), (1, 91, True), (1, 240, True), (1, 90, False), (1, 35, False)],
    CRITICAL: [(1, 90, True), (1, 90, True), (1, 12, True), (2, 200, False), (3, 120, True)],
}
FACTORS = {
    "revenue": [*REVENUE],
    "refunds": [*REFUNDS],
    "links": [LOW, *MANY_LINKS],
    "complaints": [*MANY_COMPLAINTS],
    "history": [*HISTORY],
    "probation": [LOW, MEDIUM],
}

OFF_HOURS = {"by day": (20, 299), "at all hours": (300, 600), "by night": (601, 950)}  # in tenths
COMPLAINTS = {"few complaints": (0, 2), "some complaints": (3, 5), "many complaints": (6, 10)}
GROUPS = [*v1.GROUPS, ["burst", "no burst"], ["spike", "no spike"], ["new", "old"], list(OFF_HOURS)]
# A trait that is listed twice earns two points.
POINTS = {
    TEMPORAL: ["burst", "burst", "by night", "spike", "new network", "new network"],
    ABUSIVE: [*v1.POINTS[ABUSIVE], "burst", "burst", "new"],
    MISLEADING: [*v1.POINTS[MISLEADING], "spike", "many complaints"],
    PERSONAL: [*v1.POINTS[PERSONAL], "by day"],
    CLEAN: [*v1.POINTS[CLEAN], "no burst", "by day", "few complaints"],
}
NEEDED = {TEMPORAL: 4, ABUSIVE: 4, MISLEADING: 4, PERSONAL: 3, CLEAN: 6}


def generate(rng: Random) -> Iterator[dict[str, object]]:
    cases = {label: deck(rng, options) for label, options in CASES.items()}
    for label, serial in zip(deck(rng, CASES), serials(rng, 7), strict=False):
        kind, severity = next(cases[label])
        levels = _levels(rng, label, severity)
        traits = _traits(rng, kind, levels)
        yield {
            "account_id": f"ACC{serial}",
            **v1.columns(rng, traits),
            **_figures(rng, traits, levels),
            **_history(rng, traits, levels),
            "final_decision": label,
        }


def _levels(rng: Random, label: str, severity: int) -> dict[str, int]:
    """The severity that each factor reaches."""
    factors = dict(FACTORS)
    if label == "Inconclusive":
        factors["history"] = [LOW]
    causes = [name for name, levels in factors.items() if severity in levels]
    cause = "history" if label == "Manual Review Required" else rng.choice(causes)
    lower = {name: [level for level in levels if level < severity] for name, levels in factors.items()}
    return {name: rng.choice(levels or [LOW]) for name, levels in lower.items()} | {cause: severity}


def _traits(rng: Random, kind: str, levels: dict[str, int]) -> set[str]:
    links = ["no links", "few links"] if levels["links"] == LOW else ["many links"]
    complaints = list(COMPLAINTS) if levels["complaints"] == LOW else ["many complaints"]
    return next(t for t in v1.accounts(rng, [*GROUPS, links, complaints]) if _kind_of(t) == kind)


def _kind_of(traits: set[str]) -> str:
    if {"new", "many links"} <= traits:
        traits = traits | {"new network"}
    return [*v1.ranking(traits, POINTS, NEEDED), UNCLEAR][0]


def _figures(rng: Random, traits: set[str], levels: dict[str, int]) -> dict[str, object]:
    (off_hours,) = (span for trait, span in OFF_HOURS.items() if trait in traits)
    spans = COMPLAINTS | {"many complaints": MANY_COMPLAINTS[levels["complaints"]]}
    (complaints,) = (span for trait, span in spans.items() if trait in traits)
    cents = v1.within(rng, *REVENUE[levels["revenue"]])
    figures: dict[str, object] = {
        "revenue_amount": cents / 100,
        "total_lifetime_revenue": (cents + rng.randrange(8000_00)) / 100,
        "refund_rate_percentage": v1.within(rng, *REFUNDS[levels["refunds"]]) / 10,
        "customer_complaint_count": v1.within(rng, *complaints),
        "off_hours_activity_percentage": v1.within(rng, *off_hours) / 10,
        "registration_burst_detected": "burst" in traits,
        "activity_spike_detected": "spike" in traits,
    }
    if "many links" in traits:
        figures["connected_accounts"] = v1.within(rng, *MANY_LINKS[levels["links"]])
    return figures


def _history(rng: Random, traits: set[str], levels: dict[str, int]) -> dict[str, object]:
    reviewed = datetime(2025, 1, 1, 12) + timedelta(days=rng.randrange(365))
    age = v1.within(rng, *((1, 29) if "new" in traits else (30, 700)))
    violations, days_ago, warned = rng.choice(HISTORY[levels["history"]])
    return {
        "user_email": f"member{rng.randrange(10**4)}@{rng.choice(['post', 'inbox', 'mail'])}.example",
        "registration_timestamp": f"{(reviewed - timedelta(days=age)).isoformat()}Z",
        "account_age_days": age,
        "previous_violations_count": violations,
        "last_violation_date": f"{(reviewed - timedelta(days=days_ago)).isoformat()}Z"
        if violations
        else None,
        "warning_issued": warned,
        "account_rehabilitation_status": (
            "Probation" if levels["probation"] == MEDIUM else rng.choice(["None", "None", "Active"])
        ),
    }
