"""Lookups by account id. The second version's tools build on these."""

from collections.abc import Mapping

from sopeval import Tool
from sopeval.authoring import Column, Json, Reader, boolean, decimal, integer, lookup, text

KEY = "account_id"
ACCOUNT: dict[str, Reader] = {
    "address_validity": boolean,
    "email_pattern_suspicious": boolean,
    "website_verified": boolean,
    "business_description": text,
    "account_status": text,
    "connected_accounts": integer,
    "login_geographic_consistency": boolean,
}
GUIDELINES = {
    "Abusive Account Creation": "Account Closure",
    "Misleading Ad Copy": "Account Closure",
    "Personal Orders (Related)": "No Action",
    "No Violation": "No Action",
}


def account_lookup(name: str, description: str, returns: Mapping[str, Reader | Column]) -> Tool:
    """A lookup whose result repeats the account id."""
    return lookup(name, description, key=KEY, returns={KEY: text, **returns})


def constant(value: Json) -> Column:
    return Column(KEY, lambda _: value)


investigate_account = account_lookup(
    "investigate_account", "Get an account's identity checks and its number of connected accounts.", ACCOUNT
)
analyze_traffic_patterns = account_lookup(
    "analyze_traffic_patterns",
    "Get an account's revenue, traffic, payment and order signals.",
    {
        "revenue_amount": decimal,
        "click_through_rate": decimal,
        "page_views": integer,
        "device_distribution": text,
        "referral_source_quality": text,
        "payment_method_shared": boolean,
        "order_patterns_suspicious": boolean,
    },
)
determine_enforcement_action = account_lookup(
    "determine_enforcement_action",
    "Get the guidelines that give an action for each violation type.",
    {
        "enforcement_guidelines": constant(GUIDELINES),
        "note": constant("Use the entry for the violation type that your scores gave."),
    },
)
