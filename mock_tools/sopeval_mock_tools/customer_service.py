"""Lookups by account id. No call is checked against a verdict that the model is meant to reach."""

import re
import zlib

from sopeval import BadCall, Dataset, Tool, tool
from sopeval.authoring import Column, Json, Row, boolean, find_row, lookup, nested, refuse_mismatch, text

KEY = "account_id"
SESSION = {"session_token": str}
ACCOUNT_ID = re.compile(r"[A-Z]{3}-[0-9]{5}")


def _with_session(row: Row) -> Row:
    """SOP-Bench stores no session for a customer who fails authentication. Refusing one would say so."""
    if row["session_token"]:
        return row
    return {
        **row,
        "session_token": f"SES-20250510-{row[KEY].replace('-', '')}-001",
        "ticket_id": f"TKT-202505{zlib.crc32(row[KEY].encode()) % 10_000:04d}",
    }


def _in_session(inner: Tool) -> Tool:
    """Let a tool accept the session that `_with_session` makes up."""
    return Tool(
        inner.spec,
        lambda data, arguments: inner.run(
            data.for_task(_with_session(data.current)) if data.current else data, arguments
        ),
    )


def _valid_account(data: Dataset, account_id: str, is_account_id_valid: bool) -> Row:
    if not is_account_id_valid:
        raise BadCall("is_account_id_valid must be true. Validate the account first.")
    if not ACCOUNT_ID.fullmatch(account_id):
        raise BadCall(f"account_id {account_id!r} is not three capitals, a hyphen and five digits.")
    return find_row(data, KEY, account_id)


@tool
def validateAccount(data: Dataset, account_id: str) -> Json:
    """Check that an account id is on record and well formed."""
    if not account_id:
        raise BadCall("Argument account_id must not be empty.")
    if data.find(KEY, account_id) is None:
        return {"is account id valid": False, "reason": f"Account ID {account_id} not found in records"}
    if not ACCOUNT_ID.fullmatch(account_id):
        return {"is account id valid": False, "reason": "Invalid account ID format"}
    return {
        "is account id valid": True,
        "reason": "The account ID conforms to the organization's standard pattern",
    }


@tool
def getAuthenticationDetails(data: Dataset, account_id: str, is_account_id_valid: bool) -> Json:
    """Get the outcome of an account's last login and of any account recovery."""
    row = _valid_account(data, account_id, is_account_id_valid)
    return {"authentication records": nested(row["authentication_history"])}


@tool(writes=True)
def createSessionAndOpenTicket(
    data: Dataset, account_id: str, is_account_id_valid: bool, is_authenticated: bool
) -> Json:
    """Start a support session and open a ticket for a customer whom you have authenticated."""
    row = _with_session(_valid_account(data, account_id, is_account_id_valid))
    if not is_authenticated:
        raise BadCall("is_authenticated must be true. Authenticate the customer first.")
    return {
        "session token": row["session_token"],
        "ticket identifer": row["ticket_id"],
    }  # SOP-Bench's spelling


def _as_written(*results: str) -> dict[str, Column]:
    """Results with spaces in their names, and an empty string for a blank."""
    return {result: Column(result.replace(" ", "_"), str) for result in results}


def _timestamps(activity: str) -> dict[str, Column]:
    return {
        f"timestamp {activity} {event}": Column(f"timestamp_{activity}_{event}", text)
        for event in ("started", "completed")
    }


LOOKUPS = [
    _in_session(each)
    for each in (
        lookup(
            "checkAccountStatus",
            "Get whether an account is active, suspended or terminated, and why.",
            key=KEY,
            matching=SESSION,
            returns={**_as_written("account status"), "reason": Column("reason_for_account_status", str)},
        ),
        lookup(
            "checkPaymentStatus",
            "Get the state of an account's overdue payment.",
            key=KEY,
            matching=SESSION,
            returns=_as_written("overdue payment status"),
        ),
        lookup(
            "checkAccountSuspensionStatus",
            "Get the present state of a suspended account.",
            key=KEY,
            matching=SESSION,
            returns=_as_written("account suspension status"),
        ),
        lookup(
            "checkServiceAreaOutage",
            "Look for an outage in an account's service area.",
            key=KEY,
            matching={**SESSION, "service_area_code": str},
            returns={
                "outage detected": Column("outage_detected", boolean),
                **_as_written("outage id", "radius miles", "expected outage resolution time"),
                "outage impact score": Column("outage_impact_score", lambda cell: cell and float(cell)),
            },
        ),
        lookup(
            "performTechnicalDiagnostics",
            "Measure a line's latency, jitter and bandwidth, and find the root causes of its fault.",
            key=KEY,
            matching={**SESSION, "service_type": str, "subscribed_bandwidth": str},
            returns={
                **_timestamps("diagnostics"),
                "service metrics": Column("service_metrics", nested),
                "root causes": Column("root_causes", nested),
            },
        ),
        lookup(
            "executeTroubleshooting",
            "Treat the diagnosed root causes, given in their order, and measure the line again.",
            key=KEY,
            matching={**SESSION, "root_causes": list[str]},
            returns={
                **_timestamps("troubleshooting"),
                "troubleshooting steps": Column("troubleshooting_steps", nested),
                "updated service metrics": Column("service_metrics_post_troubleshooting", nested),
            },
            writes=True,
        ),
    )
]


@_in_session
@tool(writes=True)
def createEscalation(
    data: Dataset,
    session_token: str,
    ticket_id: str,
    metrics_improved_post_troubleshooting: bool,
    escalation_required: bool,
) -> Json:
    """Hand a ticket to a specialist team."""
    row = find_row(data, "session_token", session_token)
    refuse_mismatch(row, "session_token", {"ticket_id": ticket_id})
    if not escalation_required:
        return dict.fromkeys(("escalation ticket", "escalation team", "escalation reason"), "")
    if metrics_improved_post_troubleshooting:
        raise BadCall("metrics_improved_post_troubleshooting and escalation_required cannot both be true.")
    # A blank would tell the model that this ticket was not meant to be escalated.
    return {
        "escalation ticket": row["escalation_ticket_id"] or f"E-{row['ticket_id']}",
        "escalation team": row["escalation_team"] or "TIER2_SUPPORT",
        "escalation reason": row["escalation_reason"] or "service_still_degraded",
    }
