"""Lookups by account id: the first version's, with more fields and three more records."""

from sopeval.authoring import boolean, decimal, integer, lookup, text
from sopeval_mock_tools import referral_abuse_detection_v1 as v1


def _status(cell: str) -> str | None:
    return None if cell == "None" else text(cell)


TOOLS = [
    v1.account_lookup(
        "investigate_account",
        "Get an account's identity checks, its age and its number of connected accounts.",
        {"user_email": text, "registration_timestamp": text, **v1.ACCOUNT, "account_age_days": integer},
    ),
    v1.analyze_traffic_patterns,
    v1.account_lookup(
        "analyze_temporal_patterns",
        "Get an account's registration burst, off-hours and activity spike signals.",
        {
            "registration_burst_detected": boolean,
            "off_hours_activity_percentage": decimal,
            "activity_spike_detected": boolean,
        },
    ),
    v1.account_lookup(
        "get_violation_history",
        "Get an account's earlier violations, warning and rehabilitation status.",
        {
            "previous_violations_count": integer,
            "last_violation_date": text,
            "warning_issued": boolean,
            "account_rehabilitation_status": _status,
        },
    ),
    v1.account_lookup(
        "get_financial_impact",
        "Get an account's lifetime revenue, refund rate and number of complaints.",
        {
            "total_lifetime_revenue": decimal,
            "refund_rate_percentage": decimal,
            "customer_complaint_count": integer,
        },
    ),
    lookup(
        "determine_enforcement_action",
        "Send an account's case to enforcement.",
        key=v1.KEY,
        returns={
            "message": v1.constant("Enforcement action determined successfully"),
            "note": v1.constant("The action follows from your own scores and severity."),
        },
        writes=True,
    ),
]
