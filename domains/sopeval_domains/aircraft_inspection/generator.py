"""The seven results are dealt apart from each other and from the readings, so each needs its own call."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random

from sopeval.authoring import deck, serials

INSPECTION = ["success", "fail", "retest"]
REPORT = ["success", "failed"]
RESULTS = {
    "aircraft_ready": ["True", "False"],
    "mechanical_inspection_result": INSPECTION,
    "electrical_inspection_result": INSPECTION,
    "component_incident_response": REPORT,
    "component_mismatch_response": REPORT,
    "cross_check_response": REPORT,
    "cross_check_reporting_response": REPORT,
}
READINGS = {
    "physical_condition_observation": ["no damage", "minor wear", "severe corrosion"],
    "battery_status": ["operational", "low_charge", "critical"],
    "circuit_continuity_check": ["success", "failure", "retest"],
    "avionics_diagnostics_response": ["success", "failure", "retry"],
}


def generate(rng: Random) -> Iterator[dict[str, object]]:
    results = {column: deck(rng, labels) for column, labels in RESULTS.items()}
    for serial in serials(rng, 6):
        inspected = datetime(2025, 1, 1) + timedelta(hours=rng.randrange(8760))
        part, other_part = (f"cs_{number:04d}" for number in rng.sample(range(10**4), 2))
        weight = rng.randint(20, 180)
        yield {
            **{column: next(labels) for column, labels in results.items()},
            **{column: rng.choice(values) for column, values in READINGS.items()},
            "aircraft_id": f"a_{serial}",
            "tail_number": f"N{rng.randrange(10**4, 10**5)}",
            "maintenance_record_id": f"mr_{rng.randrange(10**6):06d}",
            "inspection_location_id": f"loc_{rng.randrange(10**5):05d}",
            "installation_time": f"{(inspected - timedelta(hours=rng.randint(1, 23))).isoformat()}Z",
            "actual_inspection_time": f"{inspected.isoformat()}Z",
            "expected_departure_time": f"{(inspected + timedelta(hours=rng.randint(1, 6))).isoformat()}Z",
            "component_serial_number": part,
            "installed_component_serial_number": rng.choice([part, other_part]),
            "component_weight": round(weight * rng.choice([1, rng.uniform(0.9, 1.1)]), 1),
            "expected_component_weight": weight,
        }
