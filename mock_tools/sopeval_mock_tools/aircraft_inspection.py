"""Seven lookups by aircraft id. Each needs its readings, but the result is the one on record."""

from typing import Annotated

from pydantic import PositiveFloat

from sopeval.authoring import boolean, lookup, suggesting, text

KEY = "aircraft_id"
Inspection = Annotated[str, suggesting("success", "fail", "retest")]

TOOLS = [
    lookup(
        "VerifyAircraftClearance",
        "Check whether an aircraft is cleared for its departure.",
        key=KEY,
        requiring={"tail_number": str, "maintenance_record_id": str, "expected_departure_time": str},
        returns={"aircraft_ready": boolean},
    ),
    lookup(
        "VerifyMechanicalComponents",
        "Get the result of a component's mechanical inspection.",
        key=KEY,
        requiring={
            "component_serial_number": str,
            "inspection_location_id": str,
            "component_weight": PositiveFloat,
            "physical_condition_observation": str,
            "installation_time": str,
        },
        returns={"mechanical_inspection_result": text},
    ),
    lookup(
        "VerifyElectricalSystems",
        "Get the result of an aircraft's electrical inspection.",
        key=KEY,
        requiring={
            "battery_status": str,
            "circuit_continuity_check": str,
            "avionics_diagnostics_response": str,
        },
        returns={"electrical_inspection_result": text},
    ),
    lookup(
        "ReportComponentIncident",
        "File the incident report on the two inspection results.",
        key=KEY,
        requiring={"mechanical_inspection_result": Inspection, "electrical_inspection_result": Inspection},
        returns={"component_incident_response": text},
        writes=True,
    ),
    lookup(
        "ReportComponentMismatch",
        "File the report on the expected and installed serial numbers.",
        key=KEY,
        requiring={
            "component_serial_number": str,
            "installed_component_serial_number": str,
            "inspection_location_id": str,
        },
        returns={"component_mismatch_response": text},
        writes=True,
    ),
    lookup(
        "CrossCheckSpecifications",
        "Check a component's weight and installation time against its specification.",
        key=KEY,
        requiring={
            "component_weight": PositiveFloat,
            "expected_component_weight": PositiveFloat,
            "installation_time": str,
            "actual_inspection_time": str,
        },
        returns={"cross_check_response": text},
    ),
    lookup(
        "ReportCrossCheck",
        "File the cross-check report in the maintenance record.",
        key=KEY,
        requiring={
            "maintenance_record_id": str,
            "component_incident_response": str,
            "component_mismatch_response": str,
        },
        returns={"cross_check_reporting_response": text},
        writes=True,
    ),
]
