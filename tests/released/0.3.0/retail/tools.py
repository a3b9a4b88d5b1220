from sopeval import Dataset, State, tool

@tool
def verify_email(caller_id: str) -> dict:
    """Verify a caller by email."""
    return {"verified": True}

@tool
def verify_phone(caller_id: str) -> dict:
    """Verify a caller by phone."""
    return {"verified": True, "by": "phone"}

@tool
def get_order(order_id: str, data: Dataset) -> dict:
    """Look an order up."""
    row = data.find("order_id", order_id)
    return {"owner": row["owner"], "status": row["status"]}

@tool(writes=True)
def cancel_order(order_id: str, state: State) -> dict:
    """Cancel an order. It checks nothing."""
    state.setdefault("cancelled", []).append(order_id)
    return {"cancelled": order_id}
