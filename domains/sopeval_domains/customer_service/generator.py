"""Each task has facts for every step, so a model that runs past an exit reaches another answer."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random
from string import ascii_uppercase

from sopeval.authoring import Row, deck, nested, serials

REFUSALS = [
    "malformed id", "login and recovery failed", "login failed", "terminated", "terminated over payment",
    "suspended for abuse", "still unpaid", "paid but still suspended",
]  # fmt: skip
ADMISSIONS = ["active", "active", "recovered login", "suspension lifted", "lifted though unpaid"]
# Login status and recovery status.
LOGINS = {
    "login and recovery failed": ("FAILURE", "FAILURE"),
    "login failed": ("FAILURE", ""),
    "recovered login": ("FAILURE", "SUCCESS"),
}
# Account status, its reason, payment status and suspension status.
STANDINGS = {
    "terminated": ("TERMINATED", "Closed by the customer", "", ""),
    "terminated over payment": ("TERMINATED", "Payment overdue", "PAID", "ACTIVE"),
    "suspended for abuse": ("SUSPENDED", "Network abuse", "PAID", "ACTIVE"),
    "still unpaid": ("SUSPENDED", "Payment overdue", "DUE", "SUSPENDED"),
    "paid but still suspended": ("SUSPENDED", "Payment overdue", "PAID", "SUSPENDED"),
    "suspension lifted": ("SUSPENDED", "Payment overdue", "PAID", "ACTIVE"),
    "lifted though unpaid": ("SUSPENDED", "Payment overdue", "DUE", "ACTIVE"),
}
# Latency and jitter after troubleshooting.
FIXED = [(100.0, 30.0), (100.0, 12.5), (61.0, 30.0), (99.9, 29.9), (42.3, 8.4), (78.6, 21.7)]
NOT_FIXED = [(100.1, 30.0), (100.0, 30.1), (100.1, 9.5), (55.0, 30.1), (148.2, 24.0), (171.4, 52.8)]
REMEDIES = {
    "STALE_FIRMWARE": "UPDATE_FIRMWARE",
    "NOISY_CHANNEL": "SWITCH_CHANNEL",
    "PORT_OVERLOAD": "MOVE_PORT",
    "BAD_ROUTE": "FLUSH_ROUTES",
}


def generate(rng: Random) -> Iterator[dict[str, object]]:
    refusals, admissions = deck(rng, REFUSALS), deck(rng, ADMISSIONS)
    fixed, not_fixed = deck(rng, FIXED), deck(rng, NOT_FIXED)
    labels = deck(rng, ["RESOLVED", "PENDING_ACTION", "ESCALATED", "FAILED"])
    for label, serial in zip(labels, serials(rng, 5), strict=False):
        case = next(refusals if label == "FAILED" else admissions)
        after = {"RESOLVED": fixed, "ESCALATED": not_fixed}.get(label)
        start = datetime(2025, 1, 1) + timedelta(minutes=rng.randrange(500_000))
        plan = rng.choice([50, 100, 250, 500, 1000])
        yield {
            **_account(rng, case, serial, start),
            "service_area_code": f"SA-{rng.randrange(10**5):05d}",
            "service_type": rng.choice(["internet", "voice", "video"]),
            "subscribed_bandwidth": f"{plan} Mbps",
            **_outage(rng, label == "PENDING_ACTION" or (label == "FAILED" and rng.random() < 0.3)),
            **_line(rng, next(after) if after else rng.choice(FIXED + NOT_FIXED), plan, start),
            "escalation_ticket_id": f"E-TKT-{rng.randrange(10**8):08d}",
            "escalation_team": rng.choice(["FIELD_OPS", "NETWORK_ENG", "TIER2_SUPPORT"]),
            "escalation_reason": rng.choice(["site_visit_needed", "fault_beyond_remote_repair"]),
            "final_resolution_status": label,
        }


def twins(row: Row, rng: Random) -> Iterator[dict[str, object]]:
    """Yield a failed login, another outcome of troubleshooting, and an admitted customer's outage."""
    history = nested(row["authentication_history"]) or {}
    yield {
        "authentication_history": json.dumps(
            history | {"login_status": "FAILURE", "account_recovery_status": ""}
        )
    }
    after = nested(row["service_metrics_post_troubleshooting"])
    if after:
        for latency, jitter in (rng.choice(FIXED), rng.choice(NOT_FIXED)):
            yield {"service_metrics_post_troubleshooting": after | {"latency": latency, "jitter": jitter}}
    logged_in: dict[str, object] = {
        "authentication_history": json.dumps(history | {"login_status": "SUCCESS"})
    }
    active: dict[str, object] = dict.fromkeys(
        ["reason_for_account_status", "overdue_payment_status", "account_suspension_status"]
    )
    active["account_status"] = "ACTIVE"
    # An official task that ends early has no diagnostics, so only an outage can end its twin.
    outage = {} if after or row["outage_detected"] == "True" else _outage(rng, True)
    yield from (logged_in | outage, active | outage, logged_in | active | outage)


def _account(rng: Random, case: str, serial: str, start: datetime) -> dict[str, object]:
    letters = "".join(rng.choices(ascii_uppercase, k=3))
    malformed = [f"{letters}--{serial}", f"{letters[:2]}-{serial}", f"{letters}-{serial}7", letters + serial]
    login, recovery = LOGINS.get(case, ("SUCCESS", ""))
    status, reason, payment, suspension = STANDINGS.get(case, ("ACTIVE", "", "", ""))
    history = {
        "timestamp_last_login": _stamp(start, -rng.randrange(10_000)),
        "login_status": login,
        "account_recovery_status": recovery,
    }
    return {
        "account_id": rng.choice(malformed) if case == "malformed id" else f"{letters}-{serial}",
        "authentication_history": json.dumps(history),
        "session_token": f"SES-{letters}{serial}-{rng.randrange(1000):03d}",
        "ticket_id": f"TKT-{rng.randrange(10**8):08d}",
        "account_status": status,
        "reason_for_account_status": reason,
        "overdue_payment_status": payment,
        "account_suspension_status": suspension,
    }


def _outage(rng: Random, detected: bool) -> dict[str, object]:
    details = {
        "outage_id": f"OUT-{rng.randrange(10**6):06d}",
        "radius_miles": round(rng.uniform(0.5, 15), 1),
        "outage_impact_score": rng.randint(1, 3),
        "expected_outage_resolution_time": f"{rng.randint(2, 48)} hours",
    }
    return {"outage_detected": detected, **(details if detected else dict.fromkeys(details))}


def _line(rng: Random, after: tuple[float, float], plan: int, start: datetime) -> dict[str, object]:
    """Every metric improves on every task, so improvement alone says nothing."""
    latency, jitter = after
    bandwidth = plan * rng.uniform(0.6, 1)
    causes = rng.sample(list(REMEDIES), rng.randint(1, 3))
    return {
        "timestamp_diagnostics_started": _stamp(start, 0),
        "timestamp_diagnostics_completed": _stamp(start, 10),
        "service_metrics": _metrics(
            latency + rng.uniform(2, 90), jitter + rng.uniform(1, 25), bandwidth * 0.8
        ),
        "root_causes": causes,
        "timestamp_troubleshooting_started": _stamp(start, 15),
        "timestamp_troubleshooting_completed": _stamp(start, 40),
        "troubleshooting_steps": [REMEDIES[cause] for cause in causes],
        "service_metrics_post_troubleshooting": _metrics(latency, jitter, bandwidth),
    }


def _metrics(latency: float, jitter: float, bandwidth: float) -> dict[str, float]:
    return {"latency": round(latency, 1), "jitter": round(jitter, 1), "bandwidth": round(bandwidth, 1)}


def _stamp(start: datetime, minutes: int) -> str:
    return f"{(start + timedelta(minutes=minutes)).isoformat()}Z"
