"""The second version's rules build on the four scores and `best_type`."""

from collections.abc import Mapping

from sopeval import Facts, Rules

MANY_CONNECTED = 15
# Each type's score, and the least that qualifies.
CLOSING = {"Abusive Account Creation": ("abusive_score", 3), "Misleading Ad Copy": ("misleading_score", 3)}
HARMLESS = {"Personal Orders": ("personal_score", 3), "No Violation": ("clean_score", 4)}

rules = Rules()


@rules.output
def abusive_score(facts: Facts) -> int:
    return sum(
        [
            not facts.yes("address_validity"),
            facts.yes("email_pattern_suspicious"),
            not facts.yes("website_verified"),
            facts.number("connected_accounts") >= MANY_CONNECTED,
            not facts.yes("login_geographic_consistency"),
        ]
    )


@rules.output
def misleading_score(facts: Facts) -> int:
    return sum(
        [
            not facts.yes("website_verified"),
            facts["referral_source_quality"] in ("Low", "Medium"),
            facts.yes("order_patterns_suspicious"),
            facts.number("click_through_rate") > 0.4,
        ]
    )


@rules.output
def personal_score(facts: Facts) -> int:
    return sum(
        [
            facts.yes("payment_method_shared"),
            1 <= facts.number("connected_accounts") < MANY_CONNECTED,
            facts.yes("order_patterns_suspicious"),
            facts["referral_source_quality"] == "High",
        ]
    )


@rules.output
def clean_score(facts: Facts) -> int:
    good = ("address_validity", "website_verified", "login_geographic_consistency")
    bad = ("email_pattern_suspicious", "payment_method_shared", "order_patterns_suspicious")
    return sum(facts.yes(name) for name in good) + sum(not facts.yes(name) for name in bad)


def best_type(facts: Facts, types: Mapping[str, tuple[str, int]]) -> str | None:
    """The qualifying type with the highest score, the first of them in a tie."""
    scores = {name: facts.number(s) for name, (s, least) in types.items() if facts.number(s) >= least}
    return max(scores, key=scores.__getitem__, default=None)


@rules.output
def violation_type(facts: Facts) -> str:
    return best_type(facts, CLOSING) or best_type(facts, HARMLESS) or "Inconclusive"


@rules.output
def enforcement_action(facts: Facts) -> str:
    if facts["violation_type"] == "Inconclusive":
        return "Inconclusive"
    return "Account Closure" if facts["violation_type"] in CLOSING else "No Action"


@rules.added
def added_rules(facts: Facts) -> list[str]:
    """Return none: the original text decides every task."""
    return []
