"""Six lookups by partner id, each with a bare text as its result. The last two only confirm."""

from typing import Annotated

from sopeval.authoring import Column, lookup, suggesting

KEY = "partner_id"
ENGAGEMENT = {"engagement_score": float, "conversion_rate": float}

TOOLS = [
    lookup(
        "InvestigateViolations",
        "Investigate a partner's account, and get the status of the investigation.",
        key=KEY,
        requiring={"registered_websites": list[str], "earnings_amount": float},
        returns=Column("investigation_status"),
    ),
    lookup(
        "AnalyzeTrafficPatterns",
        "Grade a partner's traffic patterns.",
        key=KEY,
        requiring={**ENGAGEMENT, "bounce_rate": float},
        returns=Column("traffic_analysis_result"),
    ),
    lookup(
        "ValidateReferralSources",
        "Grade a partner's referral sources.",
        key=KEY,
        requiring={"unattributed_clicks": int, "top_referral_source": str},
        returns=Column("source_verification_result"),
    ),
    lookup(
        "CalculateRiskScore",
        "Get a partner's risk level.",
        key=KEY,
        requiring={"violation_type": str, **ENGAGEMENT},
        returns=Column("risk_level"),
    ),
    lookup(
        "GenerateEvidenceReport",
        "File the evidence on a partner.",
        key=KEY,
        requiring={"violation_type": str, "evidence_collected": list[str]},
        returns=Column(KEY, lambda _: "SUCCESS"),
        writes=True,
    ),
    lookup(
        "ExecuteEnforcementAction",
        "Send a partner's case to enforcement.",
        key=KEY,
        requiring={"risk_level": Annotated[str, suggesting("Low", "Medium", "High")], "violation_type": str},
        returns=Column(KEY, lambda _: "Enforcement action executed successfully"),
        writes=True,
    ),
]
