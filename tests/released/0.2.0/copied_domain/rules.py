import re

from sopeval import Facts, Rules

AMOUNT = r"\$([0-9]+(?:\.[0-9]+)?)"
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
    asked = re.search(rf"\b(?:be|to|approved for) {AMOUNT}", facts["email_body"])
    return asked is not None and float(asked[1]) == facts["listing_price"]


@rules.output
def description_is_as_asked(facts: Facts) -> bool:
    asked = re.search(r'"([^"]+)"', facts["email_body"])
    return asked is not None and asked[1].lower() == (facts["product_description"] or "").lower()
