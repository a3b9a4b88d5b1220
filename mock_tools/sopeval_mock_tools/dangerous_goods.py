"""Four lookups by product id. Each needs its text, but the score is the one on record."""

from sopeval import ToolError
from sopeval.authoring import lookup, text


def _score(cell: str) -> int:
    if not cell:
        raise ToolError("There is no score on record for this product.")
    return int(float(cell))


TOOLS = [
    lookup(
        f"calculate_{score}",
        f"Get the severity score of a product's {subject}, from 1 to 5. 0 means missing.",
        key="product_id",
        requiring={argument: str},
        returns={"product_id": text, score: _score},
    )
    for score, argument, subject in [
        ("sds_label_score", "sds_label_text", "safety data sheet"),
        ("handling_score", "handling_and_storage_guidelines", "handling and storage"),
        ("transportation_score", "transportation_requirements", "transportation"),
        ("disposal_score", "disposal_guidelines", "disposal"),
    ]
]
