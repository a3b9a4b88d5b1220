from collections.abc import Iterator

from sopeval import Facts, Rules
from sopeval.authoring import Json

MOST_LATENCY = 100
MOST_JITTER = 30

rules = Rules()


@rules.output
def is_authenticated(facts: Facts) -> bool:
    records = facts["authentication records"]
    return "SUCCESS" in (records["login_status"], records["account_recovery_status"])


@rules.output
def service_restored(facts: Facts) -> bool:
    metrics = facts["updated service metrics"]
    return bool(metrics["latency"] <= MOST_LATENCY and metrics["jitter"] <= MOST_JITTER)


@rules.calls("createEscalation")
def escalate(facts: Facts) -> list[dict[str, Json]]:
    return [{"metrics_improved_post_troubleshooting": False, "escalation_required": True}]


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original has `FAILED` only for authentication, and calls any improvement a fix."""
    if "account_status" in facts and "outage_detected" not in facts:
        yield "ineligible_is_failed"
    if facts.get("account_suspension_status") == "ACTIVE":
        yield "active_means_lifted"
    if "service_restored" in facts:
        before, after = facts["service metrics"], facts["updated service metrics"]
        improved = any(after[name] < before[name] for name in ("latency", "jitter"))
        if (improved or after["bandwidth"] > before["bandwidth"]) != facts["service_restored"]:
            yield "a_fix_meets_the_limits"
