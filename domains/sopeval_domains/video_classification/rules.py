import re
from collections.abc import Iterator

from sopeval import Facts, Rules
from sopeval.authoring import structure

FORMATS = ("mp4", "h264", "hevc")
LEAST_HEIGHT = 720
ESCALATION_CONFIDENCE = 0.8

rules = Rules()


@rules.output
def file_ok(facts: Facts) -> bool:
    height = int(facts["resolution"].partition("x")[2])
    return re.sub(r"[ .]", "", (facts["format"] or "").lower()) in FORMATS and height >= LEAST_HEIGHT


@rules.output
def top_confidence(facts: Facts) -> float:
    return max(map(float, structure(facts["confidence_scores"]) or []), default=0.0)


@rules.output
def final_decision(facts: Facts) -> str:
    categories = structure(facts["detected_categories"]) or []
    if facts.number("top_confidence") < ESCALATION_CONFIDENCE:
        return "Age Restrict" if "Nudity" in categories else "Warning"
    return "Age Restrict" if categories == ["Violence"] else "Remove"


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original says that a faulty file may be removed, and defines no threshold or action matrix."""
    if not facts["file_ok"]:
        yield "a_faulty_file_is_removed"
    elif facts["top_confidence"]:
        yield "action_matrix"
