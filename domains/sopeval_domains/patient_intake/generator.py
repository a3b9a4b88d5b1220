"""Each task starts from its six results. The patient's details are drawn apart, and give nothing away."""

from collections.abc import Iterator
from datetime import date, timedelta
from itertools import product
from random import Random

from sopeval.authoring import deck, serials

CHECKS = ["insurance_validation", "prescription_insurance_validation", "pharmacy_check"]
# Registration succeeds only when all three checks pass.
ALL_PASS, *SOME_FAIL = product(["valid", "invalid"], ["valid", "invalid"], ["yes", "no"])
RISKS = ["low", "medium", "high"]
DETAILS = {
    "insurance_provider": ["Harbour Health", "Larkspur Mutual", "Northgate Care", "Fieldstone Assurance"],
    "insurance_type": ["Private", "Medicare", "Medicaid"],
    "smoking_status": ["Never", "Former", "Current"],
    "alcohol_consumption": ["None", "Occasional", "Moderate", "Heavy"],
    "exercise_frequency": ["None", "1-2 times", "3-4 times", "5+ times"],
    "preferred_pharmacy_name": ["Alder Pharmacy", "Corner Chemist", "Juniper Drugs", "Quarry Road Rx"],
}
HISTORY = {
    "previous_surgeries": ["Cataract removal", "Hernia repair", "Wrist fixation", "Skin graft"],
    "chronic_conditions": ["Eczema", "Gout", "Anaemia", "Glaucoma", "Epilepsy"],
}
STREETS = ["Mill Road, Dayton, OH", "Canal Way, Tacoma, WA", "Orchard Lane, Boise, ID"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    failures, risks = deck(rng, SOME_FAIL), deck(rng, product(RISKS, RISKS))
    for label, serial in zip(deck(rng, ["success", "failure"]), serials(rng, 9), strict=False):
        lifestyle, overall = next(risks)
        yield {
            "user_registration": label,
            **dict(zip(CHECKS, ALL_PASS if label == "success" else next(failures), strict=True)),
            "life_style_risk_level": lifestyle,
            "overall_risk_level": overall,
            "patient_id": f"P{serial}",
            **{column: rng.choice(values) for column, values in DETAILS.items()},
            **{column: rng.sample(items, rng.randint(0, 2)) or ["None"] for column, items in HISTORY.items()},
            "policy_number": f"INS{rng.randrange(10**6):06d}",
            "group_number": f"GRP{rng.randrange(10**6):06d}",
            "coverage_start_date": date(2021, 1, 1) + timedelta(days=rng.randrange(1400)),
            "preferred_pharmacy_address": f"{rng.randint(1, 999)} {rng.choice(STREETS)}",
            "pharmacy_phone": f"{rng.randint(201, 989)}-555-01{rng.randrange(100):02d}",
        }
