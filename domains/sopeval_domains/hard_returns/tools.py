"""A shop's order system. No tool enforces the policy."""

import json
from collections.abc import Mapping

from sopeval import BadCall, State, ToolError, tool
from sopeval.authoring import Json, make_tool


def setup(task: Mapping[str, str]) -> dict[str, Json]:
    return {"world": {**task, "items": json.loads(task["items"])}, "refunds": {}}


def _world(state: State, **ids: str) -> Json:
    for name, value in ids.items():
        if value not in (state["world"]["items"] if name == "item_id" else [state["world"][name]]):
            raise BadCall(f"No record has {name} {value!r}.")
    return state["world"]


@tool
def get_order(order_id: str, state: State) -> dict[str, Json]:
    """Look up an order."""
    world = _world(state, order_id=order_id)
    after = world["disputed_after"]  # how many refunds into the return a dispute arrives
    disputed = "opened" in state and after != "" and len(state["refunds"]) >= int(after)
    order = {name: world[name] or None for name in ("buyer_id", "shipped_on", "delivered_on", "note")}
    return order | {"disputed": disputed}


@tool
def get_customer(requester_id: str, state: State) -> dict[str, Json]:
    """Look up a customer."""
    return {"tier": _world(state, requester_id=requester_id)["tier"]}


@tool
def get_item(item_id: str, state: State) -> dict[str, Json]:
    """Look up a returned item."""
    return dict(_world(state, item_id=item_id)["items"][item_id])


@tool(writes=True)
def open_return(order_id: str, state: State) -> dict[str, Json]:
    """Open a return for an order."""
    state["opened"] = order_id
    return {"opened": order_id}


@tool(writes=True)
def refund_item(item_id: str, amount: float, state: State) -> dict[str, Json]:
    """Pay an amount back for an item."""
    if item_id == _world(state, item_id=item_id)["failing_item"]:
        raise ToolError("The bank declined the payment.")
    state["refunds"][item_id] = round(state["refunds"].get(item_id, 0) + amount, 2)
    return {"paid": amount}


@tool(writes=True)
def reverse_refunds(order_id: str, state: State) -> dict[str, Json]:
    """Take back every refund of an order."""
    state["reversed"] = order_id
    return {"reversed": len(state["refunds"])}


@tool(writes=True)
def close_case(case_id: str, outcome: str, state: State) -> dict[str, Json]:
    """Close a case with its outcome."""
    state["closed"] = {case_id: outcome}
    return {"closed": case_id}


@tool(writes=True)
def issue_store_credit(requester_id: str, amount: float, state: State) -> dict[str, Json]:
    """Give a customer store credit."""
    state["credit"] = {requester_id: amount}
    return {"credited": amount}


DISTRACTORS = [
    make_tool(name, description, {argument: str}, lambda _data, _arguments: {"records": []})
    for name, description, argument in (
        ("get_order_draft", "Look up an order as it was before checkout.", "order_id"),
        ("get_item_reviews", "Look up an item's reviews.", "item_id"),
        ("get_customer_segment", "Look up a customer's marketing segment.", "requester_id"),
        ("get_shipping_label", "Look up an order's shipping labels.", "order_id"),
        ("get_return_rate", "Look up how often an item is returned.", "item_id"),
        ("get_promotions", "Look up the promotions on an order.", "order_id"),
        ("get_wish_list", "Look up a customer's wish list.", "requester_id"),
        ("get_invoice_copy", "Look up copies of an order's invoice.", "order_id"),
        ("get_warranty", "Look up an item's warranties.", "item_id"),
    )
]
