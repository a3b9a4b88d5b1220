from sopeval import Facts, Rules
from sopeval.authoring import Json

rules = Rules()


@rules.calls("ReportCrossCheck")
def null_is_passed_as_text(facts: Facts) -> list[dict[str, Json]]:
    responses = ("component_incident_response", "component_mismatch_response")
    return [{name: facts[name] or "None" for name in responses}]
