from collections.abc import Iterator

from sopeval import Facts, Rules
from sopeval.authoring import Json

rules = Rules()


@rules.calls("InvestigateViolations")
def websites_as_a_list(facts: Facts) -> list[dict[str, Json]]:
    return [{"registered_websites": facts["registered_websites"].split(",")}]


@rules.calls("GenerateEvidenceReport")
def evidence_as_a_list(facts: Facts) -> list[dict[str, Json]]:
    return [{"evidence_collected": facts["evidence_collected"].split(",")}]


@rules.output
def enforcement_action(facts: Facts) -> str:
    at_low_risk = "No Action" if facts["violation_type"] == "None" else "Warning Issued"
    actions = {"High": "Account Closure", "Medium": "Temporary Suspension", "Low": at_low_risk}
    return actions[facts["risk_level"]]


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original allows a warning at medium risk, and does not say what evidence is conclusive."""
    if facts["risk_level"] == "Medium":
        yield "no_discretion"
    if facts["risk_level"] == "Low" and facts["violation_type"] == "None":
        yield "no_violation_is_no_evidence"
