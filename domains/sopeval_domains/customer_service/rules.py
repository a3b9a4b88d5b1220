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
