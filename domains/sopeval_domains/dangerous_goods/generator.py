"""Each task starts from its label. The texts are drawn apart from the scores, so they give nothing away."""

from collections.abc import Iterator
from itertools import product
from random import Random

from sopeval.authoring import deck, serials

UNDECIDED = "Unable to Decide"
TOTALS = {
    "Hazard Class A": range(4, 8),
    "Hazard Class B": range(8, 13),
    "Hazard Class C": range(13, 17),
    "Hazard Class D": range(17, 21),
}
ALL_SCORES = [list(scores) for scores in product(range(1, 6), repeat=4)]
BAD_IDS = ["P{}", "P_{}0", "P-{}", "PX_{}", "P__{}", "Item_{}"]
TEXTS = {
    "sds_label_text": ["May irritate skin", "Flammable vapour", "Oxidising solid", "Harmful if inhaled"],
    "handling_and_storage_guidelines": ["Keep sealed and dry", "Store below 25 C", "Ventilate the area"],
    "transportation_requirements": ["Ship upright", "Ground freight only", "Use lined drums"],
    "disposal_guidelines": ["Return to the supplier", "Licensed collection", "Neutralise first"],
}
SCORE_COLUMNS = ["sds_label_score", "handling_score", "transportation_score", "disposal_score"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    totals = {label: deck(rng, values) for label, values in TOTALS.items()}
    one_missing = deck(rng, [True, False, False])
    undecided = deck(rng, ["bad id", "bad id", 2, 2, 3, 4])
    for label, serial in zip(deck(rng, [*TOTALS, UNDECIDED]), serials(rng, 5), strict=False):
        product_id = f"P_{serial}"
        if label != UNDECIDED:
            scores = _scores_totalling(next(totals[label]), next(one_missing), rng)
        else:
            scores = list(rng.choice(ALL_SCORES))
            if isinstance(cause := next(undecided), int):
                scores[:cause] = [0] * cause
            else:
                product_id = rng.choice(BAD_IDS).format(serial)
        rng.shuffle(scores)
        yield {
            "product_id": product_id,
            **{column: rng.choice(texts) for column, texts in TEXTS.items()},
            **dict(zip(SCORE_COLUMNS, scores, strict=True)),
            "hazard_class": label,
        }


def _scores_totalling(total: int, one_missing: bool, rng: Random) -> list[int]:
    options = [scores for scores in ALL_SCORES if sum(scores) == total]
    # Blanking a score that ties for the largest leaves the total as it was, once it is filled in again.
    tied = [[0, *scores[1:]] for scores in options if scores[0] == max(scores[1:])]
    return list(rng.choice(tied if one_missing and tied else options))
