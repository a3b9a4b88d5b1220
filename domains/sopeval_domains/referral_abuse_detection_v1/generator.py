"""Each task starts from its label, draws traits that earn it, and only then gives the traits figures.

Points are counted on traits, with no code from the rules, so that each checks the other.
The second version's generator builds on this one.
"""

from collections.abc import Iterator, Mapping, Sequence
from random import Random

from sopeval.authoring import deck, serials

ABUSIVE, MISLEADING, PERSONAL, CLEAN, UNCLEAR = "abusive", "misleading", "personal", "clean", "unclear"
KINDS = {"Account Closure": [ABUSIVE, MISLEADING], "No Action": [PERSONAL, CLEAN], "Inconclusive": [UNCLEAR]}
# An account has one trait of each group.
GROUPS = [
    ["good address", "bad address"],
    ["good email", "bad email"],
    ["good website", "bad website"],
    ["good logins", "bad logins"],
    ["own payment", "shared payment"],
    ["good orders", "bad orders"],
    ["good sources", "bad sources"],
    ["few clicks", "many clicks"],
]
LINKS = {"no links": (0, 0), "few links": (1, 14), "many links": (15, 40)}
POINTS = {
    ABUSIVE: ["bad address", "bad email", "bad website", "many links", "bad logins"],
    MISLEADING: ["bad website", "bad sources", "bad orders", "many clicks"],
    PERSONAL: ["shared payment", "few links", "bad orders", "good sources"],
    CLEAN: ["good address", "good email", "good website", "good logins", "own payment", "good orders"],
}
NEEDED = {ABUSIVE: 3, MISLEADING: 3, PERSONAL: 3, CLEAN: 4}
BUSINESSES = ["Garden tool reviews", "Board game blog", "Coupon newsletter", "Cycling forum", "Pet care shop"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    kinds = {label: deck(rng, options) for label, options in KINDS.items()}
    for label, serial in zip(deck(rng, KINDS), serials(rng, 7), strict=False):
        kind = next(kinds[label])
        traits = next(t for t in accounts(rng, [*GROUPS, list(LINKS)]) if _kind_of(t) == kind)
        yield {"account_id": f"ACC{serial}", **columns(rng, traits), "enforcement_action": label}


def _kind_of(traits: set[str]) -> str:
    ranked = ranking(traits, POINTS, NEEDED)
    return [*(kind for kind in ranked if kind in (ABUSIVE, MISLEADING)), *ranked, UNCLEAR][0]


def accounts(rng: Random, groups: Sequence[Sequence[str]]) -> Iterator[set[str]]:
    while True:
        yield {rng.choice(group) for group in groups}


def ranking(traits: set[str], points: Mapping[str, list[str]], needed: Mapping[str, int]) -> list[str]:
    """The kinds that have the points they need, most points first. Ties keep the order of `needed`."""
    earned = {kind: sum(trait in traits for trait in points[kind]) for kind in needed}
    return sorted((kind for kind in needed if earned[kind] >= needed[kind]), key=lambda kind: -earned[kind])


def within(rng: Random, low: int, high: int) -> int:
    """A whole number in a range, and most often one of its ends."""
    return rng.choice([low, high, rng.randint(low, high)])


def columns(rng: Random, traits: set[str]) -> dict[str, object]:
    (links,) = (span for trait, span in LINKS.items() if trait in traits)
    return {
        "address_validity": "good address" in traits,
        "email_pattern_suspicious": "bad email" in traits,
        "website_verified": "good website" in traits,
        "login_geographic_consistency": "good logins" in traits,
        "connected_accounts": within(rng, *links),
        "payment_method_shared": "shared payment" in traits,
        "order_patterns_suspicious": "bad orders" in traits,
        "referral_source_quality": "High" if "good sources" in traits else rng.choice(["Low", "Medium"]),
        "click_through_rate": within(rng, *((41, 90) if "many clicks" in traits else (2, 40))) / 100,
        "business_description": rng.choice(BUSINESSES),
        "account_status": rng.choice(["Active", "Active", "Suspended"]),
        "revenue_amount": rng.randrange(500_000) / 100,
        "page_views": rng.randrange(50, 5000),
        "device_distribution": rng.choice(["Desktop", "Mobile", "Tablet", "Mixed"]),
    }
