import re
from collections.abc import Iterator

from sopeval import Facts, Rules

SCORES = ["sds_label_score", "handling_score", "transportation_score", "disposal_score"]
HIGHEST_TOTAL = {"A": 7, "B": 12, "C": 16}

rules = Rules()


@rules.output
def id_is_valid(facts: Facts) -> bool:
    return bool(re.fullmatch(r"P_[0-9]{5}", facts["product_id"]))


@rules.output
def missing_scores(facts: Facts) -> int:
    return sum(not facts[name] for name in SCORES)


@rules.output
def hazard_score(facts: Facts) -> int:
    present: list[int] = [facts[name] for name in SCORES if facts[name]]
    return sum(present) + max(present) * (len(SCORES) - len(present))


@rules.output
def hazard_class(facts: Facts) -> str:
    letter = next((letter for letter, top in HIGHEST_TOTAL.items() if facts["hazard_score"] <= top), "D")
    return f"Hazard Class {letter}"


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original gives up only above two missing scores, and says only that classes rise from 4 to 20."""
    if facts.get("missing_scores") == 2:
        yield "two_missing_scores"
    if facts.get("hazard_score") not in (None, 4, 20):
        yield "class_cut_offs"
