"""Each task starts from its intent and action.

An email that asks for what the listing already has reads like one that needs a change: only the tool tells.
"""

import re
from collections.abc import Iterator
from random import Random
from string import ascii_uppercase

from sopeval.authoring import Row, deck, serials

PRICING = "concern about incorrect pricing"
DESCRIPTION = "concern about incorrect description"
UNLISTED = "concern about their product not being listed"
GENERIC = "generic question about a listing"
UNCLEAR = "unable to decide"
LABELS = [
    (PRICING, "update price"),
    (PRICING, "no action"),
    (DESCRIPTION, "update description"),
    (DESCRIPTION, "no action"),
    (UNLISTED, "share listing status"),
    (GENERIC, "no action"),
    (UNCLEAR, "further clarification required"),
]
REQUESTS = {
    PRICING: [
        "We agreed last week that {id} would be {price}.",
        "Please move {id} from {seen} to {price}.",
        "A buyer told me {id} rang up at {seen}. It is meant to be {price}.",
        "Could you set {id} to {price} before the weekend?",
        "{id} ought to be {price}, rather than the {seen} on my last statement.",
        "The description of {id} is fine, but the price has to be {price}.",
        "I can't see my new price on {id}. It was supposed to be {price}.",
    ],
    DESCRIPTION: [
        'Please make the description of {id} read "{text}".',
        'Our supplier sent new wording for {id}. The full description is now "{text}".',
        'Could you replace the description of {id} with "{text}"?',
        'My edit to {id} is not showing on my phone. The description should be "{text}".',
        'The price of {id} is right, but its whole description ought to say "{text}".',
    ],
    UNLISTED: [
        "I uploaded {id} on Monday and it still is not listed.",
        "Shoppers tell me they cannot find {id} anywhere in the store.",
        "Do you know when {id} is going to go live?",
        "I need help: {id} isn't appearing under my brand.",
        "I set the price and the stock for {id}, yet it is not available to buy.",
        "All my other items are up, but {id} is not visible. What happened?",
        "We searched by name and by code, and we don't see {id}.",
        "Our launch is tomorrow and {id} isn't live.",
        "How come {id} is not showing in its category?",
    ],
    GENERIC: [
        "Is there a way to schedule a holiday price for {id}?",
        "I would like some advice on photographing {id}.",
        "What does it cost to offer {id} with next-day delivery?",
        "{id} is live and selling well. Can I add a second colour?",
        "Please send guidance on wholesale pricing for {id}.",
        "Which report shows last month's returns of {id}?",
        "How can I make {id} more visible in search?",
        "I could use help translating the manual for {id}.",
    ],
    UNCLEAR: [
        "This is about {id}, as discussed.",
        "Following up on {id}.",
        "{id} again. Same thing as last time.",
        "Forwarding my colleague's note on {id}.",
        "Something about {id} seems off to me.",
        "Please do the usual for {id}.",
    ],
}
# These name no price or text to compare, so they always need the change.
COMPLAINTS = {
    PRICING: ["{id} is on sale at {listed}, which is wrong.", "Who put {listed} on {id}? That is a mistake."],
    DESCRIPTION: [
        "The description of {id} leaves out the care instructions.",
        "Buyers keep returning {id} because its description says nothing about the weight.",
    ],
}
OPENINGS = ["", "Hello. ", "Good morning. ", "Dear seller support, I have a small shop with you. "]
CLOSINGS = ["", " Thanks.", " Kind regards.", " I am away on Friday."]
MATERIALS = ["Oak", "Steel", "Ceramic", "Walnut", "Copper"]
ITEMS = ["serving tray", "desk lamp", "plant stand", "spice rack", "wall clock", "coat hook"]
STATUSES = [
    "Listed",
    "Held for a label check",
    "Waiting for the brand owner's consent",
    "Main photo rejected",
]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    requests = {intent: deck(rng, texts) for intent, texts in REQUESTS.items()}
    for (intent, action), serial in zip(deck(rng, LABELS), serials(rng, 6), strict=False):
        changed = action in ("update price", "update description")
        cents = rng.randint(15, 300) * 100 + rng.choice([0, 1, 49, 50, 98, 99])
        listed_cents = cents + (rng.choice([-1, 1, -500, 1000]) if changed else 0)
        (material, other), item = rng.sample(MATERIALS, 2), rng.choice(ITEMS)
        text = f"{material} {item}, pack of {rng.randint(2, 6)}"
        near_misses = [f"{material} {item}", text.replace(material, other), f"{text}, boxed"]
        product_id = "P" + "".join(rng.choices(ascii_uppercase + "0123456789", k=5))
        vague = changed and rng.random() < 0.2
        message = (rng.choice(COMPLAINTS[intent]) if vague else next(requests[intent])).format(
            id=product_id,
            price=_dollars(cents),
            seen=_dollars(cents + rng.choice([-500, 1000])),
            listed=_dollars(listed_cents),
            text=rng.choice([text, text.lower()]),
        )
        yield {
            "email_id": f"E{serial}",
            "email_body": rng.choice(OPENINGS) + message + rng.choice(CLOSINGS),
            "product_id": product_id,
            "marketplace_id": "US",
            "listing_price": listed_cents / 100,
            "product_description": rng.choice(near_misses) if changed else text,
            "listing_status_details": rng.choice(STATUSES),
            "product_inventory": rng.choice([0, rng.randint(1, 400)]),
            "seller_intent": intent,
            "action": action,
        }


def twins(row: Row, rng: Random) -> Iterator[dict[str, object]]:
    """Yield listings that already have what the email quotes, and listings that no longer do."""
    for price in re.findall(r"\$([0-9]+(?:\.[0-9]+)?)", row["email_body"]):
        yield {"listing_price": float(price)}
        yield {"listing_price": round(float(price) + rng.choice([0.01, 5, 10]), 2)}
    for text in re.findall(r'"([^"]+)"', row["email_body"]):
        yield {"product_description": text}
        yield {"product_description": f"{text}, boxed"}


def _dollars(cents: int) -> str:
    return f"${cents / 100:.2f}".removesuffix(".00")
