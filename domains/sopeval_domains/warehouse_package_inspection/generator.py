"""Each task is a sound shipment, given the faults that its label needs.

Quantities and warehouses are inputs, so wrong items get their faults as often as accepted shipments do.
"""

from collections.abc import Iterator
from datetime import date, timedelta
from random import Random

from sopeval.authoring import deck, serials

FAULTS = [
    *[{"damaged"}] * 6, {"cancelled"}, {"one over"}, {"one short"}, {"far short"}, {"wrong warehouse"},
    {"just over 5% above confirmed"}, {"just over 5% below confirmed"},
    {"far over", "wrong warehouse", "damaged"},
]  # fmt: skip
VENDORS = ["Ashgrove Supply", "Bellwether Goods", "Corvid Trading", "Dunmore Wholesale", "Eastgate Parts"]
PRODUCTS = ["Steel Hinge", "Canvas Tote", "Ceramic Mug", "Garden Twine", "Bike Bell", "Oak Coaster"]
WAREHOUSES = ["FC-ABQ2", "FC-ABQ21", "FC-BOI4", "FC-DSM7", "FC-RIC3", "FC-TUL9"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    dealt = deck(rng, FAULTS)
    labels = deck(rng, ["Processing", "Resolved", "Returned to Vendor"])
    for label, serial in zip(labels, serials(rng, 9), strict=False):
        faults: set[str] = set()
        if label == "Processing":
            faults = next(dealt)
        elif label == "Returned to Vendor":
            faults = rng.choice([rng.choice(FAULTS), faults])
        ordered, confirmed, received = _quantities(rng, faults)
        intended, elsewhere = rng.sample(WAREHOUSES, 2)
        same_place = rng.choice([intended, intended, intended.lower()])
        yield {
            "po_number": f"PO{serial}",
            "vendor_id": f"V{rng.randrange(10**8):08d}",
            "vendor_name": rng.choice(VENDORS),
            "confirmed_product_id": rng.randrange(10**12, 10**13),
            "received_product_bar_code": f"photos/{serial}_barcode.jpg",
            "product_name": rng.choice(PRODUCTS),
            "ordered_quantity": ordered,
            "confirmed_quantity": confirmed,
            "received_quantity": received,
            "intended_warehouse_id": intended,
            "actual_warehouse_id": elsewhere if "wrong warehouse" in faults else same_place,
            "receipt_date": date(2025, 1, 1) + timedelta(days=rng.randrange(365)),
            "package_image_path": f"photos/{serial}_package.jpg",
            "unit_cost": rng.randint(150, 9000) / 100,
            "barcode_match": label != "Returned to Vendor",
            "package_condition": "damaged" if "damaged" in faults else "undamaged",
            "resolution_status": label,
        }


def _quantities(rng: Random, faults: set[str]) -> tuple[int, int, int]:
    """Ordered, confirmed and received."""
    five_percent = rng.randint(3, 45)
    base = 20 * five_percent
    high, low = base + five_percent, base - five_percent
    faulty = {
        "cancelled": (base, 0, 0),
        "one over": (base, base, base + 1),
        "one short": (base, base, base - 1),
        "far over": (base, base, base * 3 // 2),
        "far short": (base, base, base // 2),
        "just over 5% above confirmed": (high + 1, base, high + 1),
        "just over 5% below confirmed": (low - 1, base, low - 1),
    }
    sound = rng.choice([base, base, base, high, low])
    return next((faulty[fault] for fault in faulty if fault in faults), (sound, base, sound))
