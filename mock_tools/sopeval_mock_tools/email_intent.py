"""Lookups by product id. They work under either choice of tools, since no task could be done otherwise."""

import re

from sopeval import BadCall, Dataset, tool
from sopeval.authoring import Json, Row, decimal, find_row, integer, lookup, refuse_mismatch, text

KEY = "product_id"

LOOKUPS = [
    lookup(
        "get_product_price",
        "Get a product's listed price, in dollars.",
        key=KEY,
        requiring={"marketplace_id": str},
        returns={KEY: text, "listing_price": decimal},
    ),
    lookup(
        "get_product_description",
        "Get a product's listed description.",
        key=KEY,
        returns={KEY: text, "product_description": text},
    ),
]


def _listing(data: Dataset, product_id: str, marketplace_id: str) -> tuple[Row, dict[str, Json]]:
    """A listing's row, and the ids with which its results begin."""
    row = find_row(data, KEY, product_id)
    refuse_mismatch(row, KEY, {"marketplace_id": marketplace_id})
    return row, {name: row[name] for name in (KEY, "marketplace_id")}


@tool
def get_product_listing_status(
    data: Dataset, product_id: str, marketplace_id: str, include_history: bool = False
) -> Json:
    """Get a product's listing status in a marketplace. No history is kept."""
    row, ids = _listing(data, product_id, marketplace_id)
    return ids | {"current_status": text(row["listing_status_details"])}


@tool
def get_inventory_status(
    data: Dataset, product_id: str, marketplace_id: str, include_forecasts: bool = False
) -> Json:
    """Get a product's stock in a marketplace. No forecasts are kept."""
    row, ids = _listing(data, product_id, marketplace_id)
    return ids | {"current_stock": integer(row["product_inventory"])}


@tool
def get_product_description_from_image(
    data: Dataset, product_id: str, s3_url: str, summarize: bool = False
) -> Json:
    """Describe a product from an image at an s3:// address."""
    find_row(data, KEY, product_id)
    if not re.match(r"s3://[^/]+/.", s3_url):
        raise BadCall(f"s3_url {s3_url!r} is not an address like s3://bucket/image.png.")
    return {
        KEY: product_id,
        "image_url": s3_url,
        "description": "No details could be read from the image.",
        "is_summarized": summarize,
    }
