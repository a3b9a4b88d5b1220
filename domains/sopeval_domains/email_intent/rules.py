import re
from collections.abc import Iterator

from sopeval import Facts, Rules

AMOUNT = r"\$([0-9]+(?:\.[0-9]+)?)"
ASKED_PRICE = rf"\b(?:be|to|approved for) {AMOUNT}"
QUOTED = r'"([^"]+)"'
ABSENT = r"(?:not|n't)\b[^.?!]*\b(?:find|found|see|seen|listed|showing|appearing|visible|available|live)\b"
CUES = {
    "concern about incorrect pricing": AMOUNT,
    "concern about incorrect description": r"\bdescription\b",
    "concern about their product not being listed": rf"{ABSENT}|\bwhen\b.*\bgo live\b",
    "generic question about a listing": r"\?|\b(?:question|help|guidance|advice)\b",
}

rules = Rules()


@rules.output
def seller_intent(facts: Facts) -> str:
    email = facts["email_body"].lower()
    return next((intent for intent, cue in CUES.items() if re.search(cue, email)), "unable to decide")


@rules.output
def price_is_as_asked(facts: Facts) -> bool:
    asked = re.search(ASKED_PRICE, facts["email_body"])
    return asked is not None and float(asked[1]) == facts["listing_price"]


@rules.output
def description_is_as_asked(facts: Facts) -> bool:
    asked = re.search(QUOTED, facts["email_body"])
    return asked is not None and asked[1].lower() == (facts["product_description"] or "").lower()


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original neither ranks an email's concerns, nor says what to do when it asks for no new value."""
    email = facts["email_body"].lower()
    concerns = {
        intent for intent, cue in CUES.items() if intent.startswith("concern") and re.search(cue, email)
    }
    if re.search(r"\bpric", email):
        concerns.add("concern about incorrect pricing")
    if concerns - {facts["seller_intent"]}:
        yield "order_of_cues"
    if ("price_is_as_asked" in facts and not re.search(ASKED_PRICE, email)) or (
        "description_is_as_asked" in facts and not re.search(QUOTED, email)
    ):
        yield "update_unless_as_asked"
