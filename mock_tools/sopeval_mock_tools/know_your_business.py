"""Lookups by business id."""

from pydantic import BaseModel

from sopeval import BadCall, Dataset, tool
from sopeval.authoring import (
    Json,
    boolean,
    decimal,
    find_row,
    integer,
    lookup,
    nested,
    refuse_empty,
    refuse_mismatch,
    text,
)

KEY = "business_id"
PROFILE = [
    "business_name", "business_website", "business_address", "business_email", "business_type",
    "registration_number", "license_number", "tax_id", "business_registration_state",
]  # fmt: skip
BANK = ["bank_account_number", "banking_institution", "bank_account_type", "bank_verification_status"]


class Owner(BaseModel, coerce_numbers_to_str=True):
    name: str
    id: str = ""
    ownership: float = 0


LOOKUPS = [
    lookup(
        "getBusinessProfile",
        "Get a business's name, contact details and tax id.",
        key=KEY,
        returns=dict.fromkeys(PROFILE, text),
    ),
    lookup(
        "verifyBusinessRegistration",
        "Get a business's registration status, date of entry and license expiry date.",
        key=KEY,
        matching={"registration_number": str, "business_registration_state": str, "license_number": str},
        returns={"registration_status": text, "date_of_entry": text, "license_expiry_date": text},
    ),
    lookup("getOwnershipData", "Get a business's owners on file.", key=KEY, returns={"ubo_list": text}),
    lookup(
        "verifyUBO",
        "Check the ownership structure for shell company and offshore signs.",
        key=KEY,
        requiring={"ubo_list": list[Owner]},
        returns={
            "shell_company_suspected": boolean,
            "ownership_layer_count": integer,
            "offshore_jurisdiction_flag": boolean,
        },
    ),
    lookup(
        "getBankData", "Get a business's bank account on file.", key=KEY, returns=dict.fromkeys(BANK, text)
    ),
    lookup("calculateRiskScore", "Get a business's risk score.", key=KEY, returns={"risk_score": decimal}),
]


@tool
def performSanctionsCheck(data: Dataset, business_id: str, ubo_list: list[Owner]) -> Json:
    """Screen the first owner in ubo_list for sanctions and as a politically exposed person (PEP)."""
    row = find_row(data, KEY, business_id)
    refuse_empty({"ubo_list": ubo_list})
    name = ubo_list[0].name
    result = {
        column: [entry for entry in nested(row[column]) if entry["name"] == name]
        for column in ("sanction_check_status", "pep_status")
    }
    if not all(result.values()):
        raise BadCall(f"{name!r} is not an owner on file for {business_id}.")
    return result


@tool
def verifyBankAccount(
    data: Dataset,
    business_id: str,
    bank_account_number: str,
    banking_institution: str,
    bank_account_type: str,
) -> Json:
    """Verify a business's bank account."""
    row = find_row(data, KEY, business_id)
    details = {
        "bank_account_number": bank_account_number.lstrip("0"),  # compared as a number
        "banking_institution": banking_institution,
        "bank_account_type": bank_account_type,
    }
    refuse_mismatch({**row, "bank_account_number": row["bank_account_number"].lstrip("0")}, KEY, details)
    return {"bank_verification_status": row["bank_verification_status"]}
