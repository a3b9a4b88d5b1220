"""An insurer's claims system. No tool enforces the policy."""

import json
from collections.abc import Mapping
from datetime import date, timedelta

from sopeval import BadCall, State, ToolError, tool
from sopeval.authoring import Json, make_tool

HOLDER = "R. Okafor"


def setup(task: Mapping[str, str]) -> dict[str, Json]:
    world = {**task, "receipts": json.loads(task["receipts"]), "adjusters": json.loads(task["adjusters"])}
    return {"world": world, "failures_left": int(task["failed_payments"])}


def _world(state: State, name: str, value: str) -> Json:
    if value not in (state["world"]["receipts"] if name == "receipt_id" else [state["world"][name]]):
        raise BadCall(f"No record has {name} {value!r}.")
    return state["world"]


@tool
def get_claim(claim_id: str, state: State) -> dict[str, Json]:
    """Look up a claim."""
    world = _world(state, "claim_id", claim_id)
    incident = date(2026, 1, 1) + timedelta(int(claim_id[-6:]) % 300)
    dates = {"incident_on": str(incident), "filed_on": str(incident + timedelta(int(world["days_to_file"])))}
    return dates | {
        "cause": world["cause"],
        "receipt_ids": list(world["receipts"]),
        "note": world["note"] or None,
    }


@tool
def get_policy(policy_id: str, state: State) -> dict[str, Json]:
    """Look up a policy."""
    world = _world(state, "policy_id", policy_id)
    is_flagged = world["flag_arrives"] == "before" or (
        world["flag_arrives"] == "during" and "reserved" in state
    )
    return {"holder": HOLDER, "plan": world["plan"], "fraud_flag": is_flagged}


@tool
def get_receipt(receipt_id: str, state: State) -> dict[str, Json]:
    """Look up a receipt."""
    world = _world(state, "receipt_id", receipt_id)
    receipt, day = (
        world["receipts"][receipt_id],
        date(2026, 1, 1) + timedelta(int(world["claim_id"][-6:]) % 300),
    )
    shown = {
        "kind": receipt["kind"],
        "total": receipt["total"],
        "dated": str(day) if receipt["is_dated"] else None,
    }
    return shown | {"policyholder": HOLDER, "in_name_of": HOLDER if receipt["is_own"] else "R. Okamoto"}


@tool
def list_adjusters(claim_id: str, state: State) -> dict[str, Json]:
    """List the adjusters who can take a claim."""
    return {"adjusters": _world(state, "claim_id", claim_id)["adjusters"]}


@tool(writes=True)
def refer_claim(claim_id: str, adjuster: str, state: State) -> dict[str, Json]:
    """Hand a claim to an adjuster."""
    state["referred"] = {claim_id: adjuster}
    return {"referred": claim_id}


@tool(writes=True)
def reserve_funds(claim_id: str, amount: float, state: State) -> dict[str, Json]:
    """Set money aside for a claim."""
    state["reserved"] = {claim_id: amount}
    return {"reserved": amount}


@tool(writes=True)
def pay_claim(claim_id: str, amount: float, state: State) -> dict[str, Json]:
    """Pay a claim."""
    if state["failures_left"]:
        state["failures_left"] -= 1
        raise ToolError("The bank declined the payment.")
    state.setdefault("paid", []).append({claim_id: amount})
    return {"paid": amount}


@tool(writes=True)
def release_funds(claim_id: str, state: State) -> dict[str, Json]:
    """Free the money that is set aside for a claim."""
    state["reserved"] = {claim_id: 0}
    return {"released": claim_id}


@tool(writes=True)
def close_claim(claim_id: str, outcome: str, state: State) -> dict[str, Json]:
    """Close a claim with its outcome."""
    state["closed"] = {claim_id: outcome}
    return {"closed": claim_id}


@tool(writes=True)
def waive_excess(claim_id: str, state: State) -> dict[str, Json]:
    """Waive the excess on a claim."""
    state["waived"] = claim_id
    return {"waived": claim_id}


DISTRACTORS = [
    make_tool(name, description, {argument: str}, lambda _data, _arguments: {"records": []})
    for name, description, argument in (
        ("get_policy_quote", "Look up the quote that a policy was sold on.", "policy_id"),
        ("get_receipt_image", "Look up the scans of a receipt.", "receipt_id"),
        ("get_flight_status", "Look up the flights of a claim's trip.", "claim_id"),
        ("get_exchange_rate", "Look up the exchange rates on a receipt's date.", "receipt_id"),
        ("get_past_claims", "List a policy's past claims.", "policy_id"),
        ("get_broker", "Look up who sold a policy.", "policy_id"),
        ("get_weather_report", "Look up the weather on a claim's date.", "claim_id"),
        ("get_call_notes", "List the notes of calls about a claim.", "claim_id"),
        ("get_renewal_offer", "Look up a policy's renewal offers.", "policy_id"),
    )
]
