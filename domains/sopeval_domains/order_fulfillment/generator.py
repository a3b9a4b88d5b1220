"""Each task starts from its label, and gets a product and a customer of its own that lead there."""

from collections.abc import Callable, Iterator
from random import Random

from sopeval.authoring import Row, deck, serials
from sopeval_mock_tools import order_fulfillment as catalogue

# Stock on hand and reorder level, given the quantity ordered.
STOCK: dict[str, Callable[[int], tuple[int | None, int | None]]] = {
    "plenty": lambda n: (n + 200, 50),
    "one above the reorder level": lambda n: (n + 21, n + 20),
    "at the reorder level": lambda n: (n + 20, n + 20),
    "exactly enough, and low": lambda n: (n, n + 10),
    "one short": lambda n: (n - 1, 1),
    "none": lambda n: (0, 10),
    "not in the catalogue": lambda n: (None, None),
}
IN_STOCK = ["plenty", "one above the reorder level"]
LOW = ["at the reorder level", "exactly enough, and low"]
UNAVAILABLE = ["one short", "none", "not in the catalogue"]

# Past orders, fraud score, account state, and the order total where it matters.
CUSTOMERS = {
    "regular": (40, 0.05, "active", None),
    "at the fraud limit": (20, 0.3, "active", None),
    "new, at the order limit": (4, 0.1, "active", 500.0),
    "no longer new, large order": (5, 0.1, "active", 500.01),
    "over the fraud limit": (20, 0.31, "active", None),
    "new, over the order limit": (4, 0.1, "active", 500.01),
    "unknown": (None, None, None, None),
    "blocked": (12, 0.1, "blocked", None),
    "blocked, high fraud score": (3, 0.9, "blocked", None),
}
APPROVED = ["regular", "at the fraud limit", "new, at the order limit", "no longer new, large order"]
REVIEWED = ["over the fraud limit", "new, over the order limit"]
BLOCKED = ["blocked", "blocked, high fraud score"]

ROUTINE = ["normal", "high"]
ANY = [*ROUTINE, "urgent"]
# For each label, the kinds of stock, customer and priority that lead to it together.
CASES = {
    "fulfill_immediately": [
        (IN_STOCK, APPROVED, ANY),
        (IN_STOCK, APPROVED, ROUTINE),
        (LOW, APPROVED, ["urgent"]),
    ],
    "fulfill_delayed": [(LOW, APPROVED, ROUTINE)],
    "backorder": [(UNAVAILABLE, [*APPROVED, "unknown"], ANY)],
    "manual_review": [(list(STOCK), REVIEWED, ANY), (IN_STOCK + LOW, [*REVIEWED, "unknown"], ANY)],
    "reject": [(list(STOCK), BLOCKED, ANY)],
}
PRODUCTS = ["Desk Lamp", "Trail Backpack", "Cast Iron Pan", "Yoga Mat", "Electric Kettle", "Label Printer"]
NAMES = ["A. Okafor", "B. Lindqvist", "C. Moreau", "D. Tanaka", "E. Castillo", "F. Novak"]
ZIP_STARTS = ["005", "006", "009", "010", "100", "303", "606", "941", "994", "995", "999"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    cases = {label: deck(rng, options) for label, options in CASES.items()}
    ids = zip(serials(rng, 6), serials(rng, 6), serials(rng, 6), strict=True)
    for label, (order, product, customer) in zip(deck(rng, CASES), ids, strict=False):
        stocks, customers, priorities = next(cases[label])
        quantity = rng.randint(2, 12)
        stock, reorder_level = STOCK[rng.choice(stocks)](quantity)
        orders, fraud_score, state, total = CUSTOMERS[rng.choice(customers)]
        yield {
            "order_id": f"ORD{order}",
            "product_id": f"PROD{product}",
            "quantity_requested": quantity,
            "customer_id": f"CUST{customer}",
            "order_total": total or rng.choice([500.0, 500.01, round(rng.uniform(15, 900), 2)]),
            "destination_zip": f"{rng.choice(ZIP_STARTS)}{rng.randint(10, 99)}",
            "package_weight": round(rng.uniform(0.2, 25), 1),
            "shipping_speed": rng.choice(["standard", "express", "overnight"]),
            "order_priority": rng.choice(priorities),
            "product_name": rng.choice(PRODUCTS),
            "stock": stock,
            "reorder_level": reorder_level,
            "customer_name": rng.choice(NAMES),
            "customer_tier": rng.choice(["bronze", "silver", "gold", "platinum"]),
            "total_orders": orders,
            "fraud_score": fraud_score,
            "account_state": state,
            "expected_output": label,
        }


def twins(row: Row, rng: Random) -> Iterator[dict[str, object]]:
    """Yield other stock levels and customer standings. An official task starts from the catalogue's."""
    product, customer = catalogue.PRODUCTS.get(row["product_id"]), catalogue.CUSTOMERS.get(row["customer_id"])
    name = row.get("product_name") or (product.name if product else rng.choice(PRODUCTS))
    for levels in STOCK.values():
        stock, reorder_level = levels(int(row["quantity_requested"]))
        yield {"product_name": name, "stock": stock, "reorder_level": reorder_level}
        if row.get("stock") and stock is not None:
            yield {"stock": stock}
    name = row.get("customer_name") or (customer.name if customer else rng.choice(NAMES))
    who = {
        "customer_name": name,
        "customer_tier": row.get("customer_tier") or (customer.tier if customer else "bronze"),
    }
    for orders, fraud_score, state, _ in CUSTOMERS.values():
        yield who | {"total_orders": orders, "fraud_score": fraud_score, "account_state": state}
        if row.get("account_state") and state:
            yield {"fraud_score": fraud_score}
            yield {"account_state": state}
