"""Six lookups by patient id. Each needs its details, but the result is the one on record."""

from typing import Annotated

from sopeval.authoring import lookup, suggesting, text

KEY = "patient_id"
POLICY = {"insurance_provider": str, "policy_number": str}
Risk = Annotated[str, suggesting("low", "medium", "high")]
Validity = Annotated[str, suggesting("valid", "invalid")]

TOOLS = [
    lookup(
        "validateInsurance",
        "Check a patient's insurance cover.",
        key=KEY,
        requiring={**POLICY, "group_number": str, "coverage_start_date": str, "insurance_type": str},
        returns={"insurance_validation": text},
    ),
    lookup(
        "validatePrescriptionBenefits",
        "Check a patient's prescription cover.",
        key=KEY,
        requiring=POLICY,
        returns={"prescription_insurance_validation": text},
    ),
    lookup(
        "calculateLifestyleRisk",
        "Get a patient's lifestyle risk level.",
        key=KEY,
        requiring={"smoking_status": str, "alcohol_consumption": str, "exercise_frequency": str},
        returns={"life_style_risk_level": text},
    ),
    lookup(
        "calculateOverallRisk",
        "Get a patient's overall risk level.",
        key=KEY,
        requiring={
            "previous_surgeries": list[str],
            "chronic_conditions": list[str],
            "life_style_risk_level": Risk,
        },
        returns={"overall_risk_level": text},
    ),
    lookup(
        "verifyPharmacy",
        "Check whether a patient's preferred pharmacy is in the network.",
        key=KEY,
        requiring={"preferred_pharmacy_name": str, "preferred_pharmacy_address": str, "pharmacy_phone": str},
        returns={"pharmacy_check": text},
    ),
    lookup(
        "registerPatient",
        "Submit a patient's registration, and get whether it succeeded.",
        key=KEY,
        requiring={
            "insurance_validation": Validity,
            "prescription_insurance_validation": Validity,
            "life_style_risk_level": Risk,
            "overall_risk_level": Risk,
            "pharmacy_check": Annotated[str, suggesting("yes", "no")],
        },
        returns={"user_registration": text},
        writes=True,
    ),
]
