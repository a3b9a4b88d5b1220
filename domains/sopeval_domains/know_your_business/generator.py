"""Each task is a sound business, given the faults that its label needs. No input shows a fault."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from random import Random

from sopeval.authoring import deck, serials

CONTACT_FAULTS = ["no street number", "no city", "made-up website", "made-up email"]
RISKS = [
    "tax id prefix", "tax id short", "tax id long", "tax id all one digit", "license 43 days before",
    "license 43 days after", "registration lapsed", "first owner sanctioned", "last owner sanctioned",
    "owner is a PEP", "bank flagged", "shell company", "offshore",
]  # fmt: skip
FIRST_WORDS = ["Alder", "Birchwood", "Copper", "Granite", "Juniper", "Larkspur", "Meridian", "Quarry"]
SECOND_WORDS = ["Logistics", "Foods", "Textiles", "Robotics", "Imports", "Printing"]
STREETS = ["Mill Road", "Station Street", "Orchard Lane", "Canal Way"]
CITIES = ["Boise", "Dayton", "Tacoma", "Bridgetown", "Valletta"]
STATES = ["Idaho (USA)", "Ohio (USA)", "Texas (USA)", "Barbados", "Malta"]
OWNERS = ["A Okafor", "B Lindqvist", "C Moreau", "D Haddad", "E Castillo", "F Novak", "G Rao"]
SHARES = [[100.0], [60.0, 40.0], [50.0, 25.0, 25.0]]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    contact_faults, risks = deck(rng, CONTACT_FAULTS), deck(rng, RISKS)
    labels = deck(rng, ["approve", "escalate", "awaiting information"])
    for label, serial in zip(labels, serials(rng, 6), strict=False):
        faults = set()
        if label == "escalate":
            faults.add(next(risks))
        elif label == "awaiting information":  # it outranks any risk, so half of these have one too
            faults |= {next(contact_faults), rng.choice([rng.choice(RISKS), "no risk"])}
        yield {
            "business_id": f"biz_{serial}",
            **_profile(rng, faults),
            **_registration(rng, faults),
            **_owners(rng, faults),
            "bank_account_number": rng.randrange(10**7, 10**9),
            "banking_institution": rng.choice(["Harbour Mutual", "Fieldstone Bank", "Northgate Credit"]),
            "bank_account_type": rng.choice(["Business", "Checking", "Savings"]),
            "bank_verification_status": "Flagged" if "bank flagged" in faults else "Verified",
            "risk_score": round(rng.random(), 2),
            "escalation_status": label,
        }


def _profile(rng: Random, faults: set[str]) -> dict[str, object]:
    first, second = rng.choice(FIRST_WORDS), rng.choice(SECOND_WORDS)
    site = rng.choice([first + second, first[:4] + "co", "my" + second]).lower()
    # Three letters of the name are one too few.
    made_up = rng.choice(["bestdeal4u", "qwzx", first[:3].lower() + "xyz"])
    website = made_up if "made-up website" in faults else site
    email = made_up if "made-up email" in faults else site
    number = "" if "no street number" in faults else f"{rng.randint(1, 999)} "
    city = "" if "no city" in faults else f", {rng.choice(CITIES)}"
    digits = rng.choice([f"{rng.randrange(10**5):05d}", "77777"])
    digits += str((int(digits[0]) + rng.randint(1, 9)) % 10)
    tax_ids = {
        "tax id prefix": f"VAT{digits}",
        "tax id short": f"TIN{digits[1:]}",
        "tax id long": f"TIN{digits}4",
        "tax id all one digit": f"TIN{digits[0] * 6}",
    }
    sound_tax_id = rng.choice(["TIN", "TIN", "tin"]) + digits
    return {
        "business_name": f"{first} {second} {rng.choice(['Ltd', 'LLC', 'Inc'])}",
        "business_website": rng.choice(["www.{}.example", "www.{}.example", "www{}example"]).format(website),
        "business_email": rng.choice(["desk@{}.example", "desk@{}.example", "desk{}.example"]).format(email),
        "business_address": f"{number}{rng.choice(STREETS)}{city}",
        "business_type": second,
        "tax_id": next((tax_ids[fault] for fault in tax_ids if fault in faults), sound_tax_id),
    }


def _registration(rng: Random, faults: set[str]) -> dict[str, object]:
    entry = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=rng.randrange(900))
    gap = rng.choice([-42, 42, rng.randint(-41, 41)])
    gap = -43 if "license 43 days before" in faults else 43 if "license 43 days after" in faults else gap
    return {
        "registration_number": f"REG{rng.randrange(10**6):06d}",
        "business_registration_state": rng.choice(STATES),
        "license_number": f"LIC{rng.randrange(10**6):06d}",
        "registration_status": "Inactive" if "registration lapsed" in faults else "Active",
        "date_of_entry": entry,
        "license_expiry_date": entry + timedelta(days=gap),
    }


def _owners(rng: Random, faults: set[str]) -> dict[str, object]:
    shares = rng.choice(SHARES)
    names = rng.sample(OWNERS, len(shares))
    sanctions = {name: rng.choice(["Clear", "Clear", "Clear", "Pending"]) for name in names}
    if "first owner sanctioned" in faults:
        sanctions[names[0]] = "Matched"
    if "last owner sanctioned" in faults:
        sanctions[names[-1]] = "Matched"
    exposed = rng.choice(names) if "owner is a PEP" in faults else None
    return {
        "ubo_list": [
            {"name": name, "id": f"ID{rng.randint(100, 999)}", "ownership": share}
            for name, share in zip(names, shares, strict=True)
        ],
        "sanction_check_status": [{"name": name, "status": status} for name, status in sanctions.items()],
        "pep_status": [{"name": name, "status": "Yes" if name == exposed else "No"} for name in names],
        "shell_company_suspected": "shell company" in faults,
        "offshore_jurisdiction_flag": "offshore" in faults,
        "ownership_layer_count": rng.randint(1, 3),
    }
