from collections.abc import Iterator
from datetime import datetime, timedelta

from sopeval import Facts, Rules
from sopeval.authoring import Json

rules = Rules()


@rules.calls("ReportCrossCheck")
def null_is_passed_as_text(facts: Facts) -> list[dict[str, Json]]:
    responses = ("component_incident_response", "component_mismatch_response")
    return [{name: facts[name] or "None" for name in responses}]


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original files a report only when something is wrong, and records null otherwise."""
    failed = "fail" in (facts["mechanical_inspection_result"], facts["electrical_inspection_result"])
    swapped = facts["component_serial_number"] != facts["installed_component_serial_number"]
    weight, expected = facts.number("component_weight"), facts.number("expected_component_weight")
    installed, inspected = (
        datetime.fromisoformat(facts[t]) for t in ("installation_time", "actual_inspection_time")
    )
    off_spec = abs(weight - expected) > 0.02 * expected or abs(inspected - installed) > timedelta(hours=24)
    is_due = {
        "component_incident_response": failed,
        "component_mismatch_response": swapped,
        "cross_check_response": off_spec,
        "cross_check_reporting_response": failed or swapped or off_spec,
    }
    if any(facts[report] and not due for report, due in is_due.items()):
        yield "reports_are_always_filed"
