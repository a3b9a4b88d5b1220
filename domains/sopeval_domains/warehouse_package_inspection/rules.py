from collections.abc import Iterator

from sopeval import Facts, Rules
from sopeval.authoring import Json

rules = Rules()


@rules.output
def problem_type(facts: Facts) -> list[str]:
    return [*facts["quantity_problems"], *facts["location_problems"], *facts["damage_problems"]]


@rules.calls("calculateChargeback")
def charge_for_every_problem(facts: Facts) -> list[dict[str, Json]]:
    return [{"problem_type": problem_type(facts)}]


@rules.calls("updateResolutionStatus")
def start_from_pending(facts: Facts) -> list[dict[str, Json]]:
    return [{"current_status": "Pending"}]


@rules.output
def resolution_status(facts: Facts) -> str:
    if not facts.yes("barcode_match"):
        return "Returned to Vendor"
    return "Processing" if facts["problem_type"] else "Resolved"


@rules.calls("generateProblemReport")
def report(facts: Facts) -> list[dict[str, Json]]:
    if not facts.yes("barcode_match"):
        return [
            {"problem_type": ["Wrong Item"], "charge_amount": 0, "resolution_status": "Returned to Vendor"}
        ]
    return [{name: facts[name] for name in ("charge_amount", "resolution_status")}]


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original has no status `Resolved`, so a shipment with no problem stays `Pending`."""
    if facts.yes("barcode_match") and not facts["problem_type"]:
        yield "no_problem_is_resolved"
