"""Two inspections that read the task's row, and five calculators.

SOP-Bench's inspections ignore the shipment and do arithmetic on its number. `data.upstream` keeps that.
"""

from collections import Counter
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from sopeval import BadCall, Dataset, tool
from sopeval.authoring import Json, boolean, find_row, refuse_empty, refuse_mismatch

KEY = "po_number"
Problem = Literal[
    "Wrong Item", "Cancelled Quantity", "Unconfirmed Quantity", "Overage Quantity", "Underage Quantity",
    "Severe Unmatched Quantity", "Wrong Warehouse", "Vendor Damaged",
]  # fmt: skip
Status = Literal["Pending", "Processing", "Resolved", "Returned to Vendor"]


@tool
def validateBarcode(
    data: Dataset, po_number: str, confirmed_product_id: str, received_product_bar_code: str
) -> Json:
    """Compare the barcode in a photo with the confirmed product id."""
    row = find_row(data, KEY, po_number)
    given = {
        "confirmed_product_id": confirmed_product_id,
        "received_product_bar_code": received_product_bar_code,
    }
    refuse_mismatch(row, KEY, given)
    matches = int(po_number[2:]) % 2 == 0 if data.upstream else boolean(row["barcode_match"])
    if matches:
        return {"barcode_match": True, "problem_type": [], "resolution_status": "Processing"}
    return {"barcode_match": False, "problem_type": ["Wrong Item"], "resolution_status": "Returned to Vendor"}


@tool
def calculateQuantityVariance(
    data: Dataset,
    po_number: str,
    ordered_quantity: NonNegativeInt,
    confirmed_quantity: NonNegativeInt,
    received_quantity: NonNegativeInt,
    QVT: NonNegativeFloat = 5,
) -> Json:
    """List a shipment's quantity problems. QVT is the tolerated variance in percent, 5 by default."""
    find_row(data, KEY, po_number)
    if confirmed_quantity == 0:
        return {"quantity_variance": 0, "problem_type": ["Cancelled Quantity"], "chargeable": False}
    variance = 100 * (received_quantity - confirmed_quantity) / confirmed_quantity
    found = {
        "Overage Quantity": received_quantity > ordered_quantity,
        "Underage Quantity": received_quantity < ordered_quantity,
        "Severe Unmatched Quantity": abs(variance) > QVT,
    }
    problems = [problem for problem, present in found.items() if present]
    return {
        "quantity_variance": round(variance, 2),
        "problem_type": problems,
        "chargeable": bool(problems) and not found["Overage Quantity"],
    }


@tool
def verifyWarehouseLocation(
    data: Dataset, po_number: str, intended_warehouse_id: str, actual_warehouse_id: str
) -> Json:
    """Check that a shipment reached the intended warehouse."""
    find_row(data, KEY, po_number)
    refuse_empty({"intended_warehouse_id": intended_warehouse_id, "actual_warehouse_id": actual_warehouse_id})
    matches = intended_warehouse_id.strip().casefold() == actual_warehouse_id.strip().casefold()
    return {"location_match": matches, "problem_type": [] if matches else ["Wrong Warehouse"]}


@tool
def assessPackageCondition(data: Dataset, po_number: str, package_image_path: str) -> Json:
    """Look for damage in the photo of a package."""
    row = find_row(data, KEY, po_number)
    refuse_mismatch(row, KEY, {"package_image_path": package_image_path})
    damaged = int(po_number[2:]) % 3 == 0 if data.upstream else row["package_condition"] == "damaged"
    if damaged:
        return {"package_condition": "damaged", "problem_type": ["Vendor Damaged"]}
    return {"package_condition": "intact", "problem_type": []}


@tool
def calculateChargeback(
    data: Dataset,
    po_number: str,
    problem_type: list[Problem],
    ordered_quantity: NonNegativeInt,
    received_quantity: NonNegativeInt,
    unit_cost: PositiveFloat,
) -> Json:
    """Work out what the vendor owes for a list of problems."""
    find_row(data, KEY, po_number)
    received = received_quantity * unit_cost
    shortfall = max(ordered_quantity - received_quantity, 0) * unit_cost
    charges = {
        "Wrong Item": received,
        "Vendor Damaged": received,
        "Wrong Warehouse": received * 0.1,
        "Cancelled Quantity": shortfall,
        "Unconfirmed Quantity": shortfall,
    }
    amount = sum((charge for problem, charge in charges.items() if problem in problem_type), 0.0)
    return {"chargeable": amount > 0, "charge_amount": round(amount, 2)}


@tool(writes=True)
def updateResolutionStatus(
    data: Dataset, po_number: str, problem_type: list[Problem], current_status: Status
) -> Json:
    """Move a shipment's status on, according to its problems."""
    row = find_row(data, KEY, po_number)
    status = current_status
    if "Wrong Item" in problem_type:
        status = "Returned to Vendor"
    elif problem_type and current_status == "Returned to Vendor":
        raise BadCall("current_status cannot be Returned to Vendor unless problem_type has Wrong Item.")
    elif problem_type and current_status == "Pending":
        status = "Processing"
    return {"resolution_status": status, "updated_at": row["receipt_date"]}


@tool(writes=True)
def generateProblemReport(
    data: Dataset,
    po_number: str,
    vendor_id: str,
    vendor_name: str,
    problem_type: list[Problem],
    charge_amount: NonNegativeFloat = 0.0,
    resolution_status: Status = "Pending",
) -> Json:
    """File the report of an inspection."""
    row = find_row(data, KEY, po_number)
    refuse_empty({"vendor_id": vendor_id, "vendor_name": vendor_name})
    primary = problem_type[0] if problem_type else "None"
    next_steps = {
        "Initiate immediate return to vendor": "Wrong Item" in problem_type,
        "Document damage with photos": "Vendor Damaged" in problem_type,
        "Reconcile quantity discrepancy": any(problem.endswith("Quantity") for problem in problem_type),
        "Await vendor acknowledgment": resolution_status == "Pending",
    }
    return {
        "report_id": f"RPT-{po_number}",
        "problem_summary": {
            "total_problems": len(problem_type),
            "unique_problems": len(set(problem_type)),
            "problems_breakdown": Counter(problem_type),
            "primary_issue": primary,
        },
        "chargeback_details": {
            "chargeable": charge_amount > 0,
            "charge_amount": charge_amount,
            "charge_date": row["receipt_date"],
            "charge_reason": primary,
        },
        "resolution_details": {
            "current_status": resolution_status,
            "status_date": row["receipt_date"],
            "requires_return": "Wrong Item" in problem_type,
            "next_steps": [step for step, due in next_steps.items() if due],
        },
    }
