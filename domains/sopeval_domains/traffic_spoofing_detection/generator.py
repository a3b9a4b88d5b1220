"""Each task starts from its action. The figures and the other tools' results say nothing of the risk."""

from collections.abc import Iterator
from random import Random

from sopeval.authoring import deck, serials

# For each action: its risk level, and whether a violation may be named.
CASES = {
    "Account Closure": ("High", [True, False]),
    "Temporary Suspension": ("Medium", [True, False]),
    "Warning Issued": ("Low", [True]),
    "No Action": ("Low", [False]),
}
VIOLATIONS = ["Forged Referrer", "Hidden Redirect", "Cloaked Link", "Bot Clicks", "Cookie Dropping"]
EVIDENCE = ["server_logs", "page_captures", "click_samples"]
SITES = ["dealnest", "gadgetlane", "homeharbour", "trailnotes", "pantrypicks"]
SOURCES = ["search.example", "social.example", "adnetwork.example", "newsletter.example", "unknown"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    named = {label: deck(rng, options) for label, (_, options) in CASES.items()}
    for label, serial in zip(deck(rng, CASES), serials(rng, 6), strict=False):
        sites = rng.sample(SITES, rng.randint(1, 2))
        yield {
            "enforcement_action": label,
            "risk_level": CASES[label][0],
            "violation_type": rng.choice(VIOLATIONS) if next(named[label]) else "None",
            "partner_id": f"PARTNER{serial}",
            "registered_websites": ",".join(f"https://{site}.example/" for site in sites),
            "earnings_amount": round(rng.uniform(1, 5000), 2),
            "engagement_score": round(rng.uniform(0, 4), 1),
            "conversion_rate": round(rng.uniform(0, 0.3), 3),
            "bounce_rate": round(rng.uniform(30, 100), 1),
            "unattributed_clicks": rng.randrange(5000),
            "top_referral_source": rng.choice(SOURCES),
            "evidence_collected": ",".join(rng.sample(EVIDENCE, rng.randint(1, 3))),
            "investigation_status": "Completed",
            "traffic_analysis_result": rng.choice(["NORMAL", "SUSPICIOUS", "VIOLATION_DETECTED"]),
            "source_verification_result": rng.choice(["PASSED", "WARNING", "FAILED"]),
        }
