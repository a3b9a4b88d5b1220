"""These tools compute their results. An unknown id or speed is an ordinary result, not an error."""

from typing import Annotated, NamedTuple

from sopeval import Dataset, tool
from sopeval.authoring import Json, suggesting


class Product(NamedTuple):
    name: str
    stock: int
    reorder_level: int


class Customer(NamedTuple):
    name: str
    tier: str
    orders: int
    fraud_score: float
    blocked: bool = False


# What the official tasks refer to.
PRODUCTS = {
    "PROD001": Product("Wireless Headphones", 150, 20),
    "PROD002": Product("USB-C Cable", 500, 100),
    "PROD003": Product("Laptop Stand", 5, 10),
    "PROD004": Product("Mechanical Keyboard", 0, 15),
    "PROD005": Product("Monitor Arm", 75, 25),
    "PROD006": Product("Webcam HD", 200, 30),
    "PROD007": Product("Mouse Pad XL", 1000, 200),
    "PROD008": Product("Phone Charger", 3, 50),
    "PROD009": Product("Bluetooth Speaker", 0, 20),
    "PROD010": Product("Smart Watch", 45, 15),
}
CUSTOMERS = {
    "CUST001": Customer("John Smith", "gold", 45, 0.02),
    "CUST002": Customer("Jane Doe", "platinum", 150, 0.01),
    "CUST003": Customer("Bob Wilson", "bronze", 3, 0.15),
    "CUST004": Customer("Alice Brown", "silver", 20, 0.35),
    "CUST005": Customer("Charlie Davis", "bronze", 5, 0.85, blocked=True),
    "CUST006": Customer("Emma Johnson", "gold", 78, 0.03),
    "CUST007": Customer("David Lee", "silver", 25, 0.08),
    "CUST008": Customer("Sarah Miller", "platinum", 200, 0.01),
    "CUST009": Customer("Mike Garcia", "bronze", 8, 0.12),
    "CUST010": Customer("Lisa Anderson", "gold", 55, 0.25),
}
# Base price, price for each pound, and the fewest and most days.
RATES = {"standard": (5.99, 0.5, 5, 7), "express": (12.99, 1.0, 2, 3), "overnight": (24.99, 2.0, 1, 1)}
REMOTE_ZIPS = ("006", "007", "008", "009", "995", "996", "997", "998", "999")
STOCK_STATUSES = ("in_stock", "low_stock", "out_of_stock", "insufficient_stock", "product_not_found")


def _product(data: Dataset, product_id: str) -> Product | None:
    row = data.find("product_id", product_id)
    if row and row.get("stock"):
        return Product(row["product_name"], int(row["stock"]), int(row["reorder_level"]))
    return PRODUCTS.get(product_id)


def _customer(data: Dataset, customer_id: str) -> Customer | None:
    row = data.find("customer_id", customer_id)
    if row and row.get("account_state"):
        history = int(row["total_orders"]), float(row["fraud_score"])
        return Customer(
            row["customer_name"], row["customer_tier"], *history, row["account_state"] == "blocked"
        )
    return CUSTOMERS.get(customer_id)


@tool
def check_inventory(data: Dataset, product_id: str, quantity_requested: int) -> Json:
    """Get a product's inventory status and available quantity."""
    product = _product(data, product_id.upper())
    if product is None:
        return {
            "inventory_status": "product_not_found",
            "available_quantity": 0,
            "can_fulfill": False,
            "message": f"Product {product_id.upper()} not found in catalog",
        }
    if product.stock == 0:
        status = "out_of_stock"
    elif product.stock < quantity_requested:
        status = "insufficient_stock"
    else:
        status = "low_stock" if product.stock <= product.reorder_level else "in_stock"
    return {
        "inventory_status": status,
        "available_quantity": product.stock,
        "quantity_requested": quantity_requested,
        "can_fulfill": status in ("in_stock", "low_stock"),
        "product_name": product.name,
    }


@tool
def validate_customer(data: Dataset, customer_id: str, order_total: float) -> Json:
    """Get a customer's status for an order, after account and fraud checks."""
    customer = _customer(data, customer_id.upper())

    def result(status: str, **details: Json) -> Json:
        tier = customer.tier if customer else "none"
        return {"customer_status": status, "customer_tier": tier, "approved": status == "approved", **details}

    if customer is None:
        return result("unknown", message=f"Customer {customer_id.upper()} not found")
    if customer.blocked:
        return result("blocked", message="Customer account is blocked")
    if customer.fraud_score > 0.3:
        return result(
            "review_required", fraud_score=customer.fraud_score, message="Order flagged for fraud review"
        )
    if customer.orders < 5 and order_total > 500:
        return result("review_required", message="Large order from new customer requires review")
    return result("approved", customer_name=customer.name, total_orders=customer.orders)


@tool
def calculate_shipping(
    destination_zip: str, package_weight: float, shipping_speed: Annotated[str, suggesting(*RATES)]
) -> Json:
    """Get the shipping cost and delivery days for a package."""
    speed = shipping_speed.lower()
    if speed not in RATES:
        message = f"Invalid shipping speed: {speed}. Use standard, express, or overnight."
        return {"shipping_cost": 0, "delivery_days": 0, "success": False, "message": message}
    base, per_pound, fewest_days, most_days = RATES[speed]
    remote = destination_zip.zfill(5).startswith(REMOTE_ZIPS)
    return {
        "shipping_cost": round((base + per_pound * package_weight) * (1.5 if remote else 1), 2),
        "delivery_days": most_days + 2 if remote else fewest_days,
        "shipping_speed": speed,
        "is_remote_area": remote,
        "success": True,
    }


@tool
def make_fulfillment_decision(
    inventory_status: Annotated[str, suggesting(*STOCK_STATUSES)],
    customer_status: Annotated[str, suggesting("approved", "blocked", "review_required", "unknown")],
    shipping_cost: float,
    order_priority: Annotated[str, suggesting("normal", "high", "urgent")],
) -> Json:
    """Get the fulfillment decision from the results of the other tools."""
    stock, customer = inventory_status.lower(), customer_status.lower()

    def result(decision: str, reason: str, action: str) -> Json:
        cost = {"shipping_cost": shipping_cost} if decision.startswith("fulfill") else {}
        return {"decision": decision, "reason": reason, "action_required": action, **cost}

    if customer == "blocked":
        return result("reject", "Customer account is blocked", "none")
    if customer == "review_required":
        return result("manual_review", "Customer requires manual review", "fraud_team_review")
    if stock in ("out_of_stock", "product_not_found"):
        return result("backorder", "Product not available", "notify_customer_backorder")
    if stock == "insufficient_stock":
        return result("backorder", "Insufficient inventory for requested quantity", "partial_or_backorder")
    if customer == "approved" and (order_priority.lower() == "urgent" or stock == "in_stock"):
        return result("fulfill_immediately", "Order approved for immediate fulfillment", "ship_today")
    if customer == "approved" and stock == "low_stock":
        return result("fulfill_delayed", "Low stock - scheduling for batch fulfillment", "schedule_shipment")
    return result("manual_review", "Unable to automatically determine fulfillment path", "operations_review")
