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
