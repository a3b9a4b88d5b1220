import re
from datetime import datetime

from sopeval import Facts, Rules
from sopeval.authoring import Json, structure

LICENSE_WINDOW_DAYS = 42

rules = Rules()


@rules.output
def contact_ok(facts: Facts) -> bool:
    stems = [word[:4] for word in re.findall(r"[a-z]{4,}", facts["business_name"].lower())]

    def names_the_business(field: str) -> bool:
        letters = re.sub(r"[^a-z]", "", (facts[field] or "").lower())
        return any(stem in letters for stem in stems)

    has_address = re.match(r"[0-9]+ [^,]+, *\S", facts["business_address"] or "")
    return (
        bool(has_address) and names_the_business("business_website") and names_the_business("business_email")
    )


@rules.output
def tax_id_ok(facts: Facts) -> bool:
    match = re.fullmatch(r"TIN([0-9]{6})", (facts["tax_id"] or "").upper())
    return match is not None and len(set(match[1])) > 1


@rules.output
def registration_ok(facts: Facts) -> bool:
    gap = datetime.fromisoformat(facts["license_expiry_date"]) - datetime.fromisoformat(
        facts["date_of_entry"]
    )
    return facts["registration_status"] == "Active" and abs(gap).days <= LICENSE_WINDOW_DAYS


@rules.calls("performSanctionsCheck")
def one_call_for_each_owner(facts: Facts) -> list[dict[str, Json]]:
    return [{"ubo_list": [owner]} for owner in structure(facts["ubo_list"]) or []]


@rules.output
def owners_ok(facts: Facts) -> bool:
    return not any(
        result["sanction_check_status"][0]["status"] == "Matched"
        or result["pep_status"][0]["status"] == "Yes"
        for result in facts.results("performSanctionsCheck")
    )


@rules.output
def escalation_status(facts: Facts) -> str:
    if not facts.yes("contact_ok"):
        return "awaiting information"
    passed = all(facts.yes(check) for check in ("tax_id_ok", "registration_ok", "owners_ok"))
    flagged = facts.yes("shell_company_suspected") or facts.yes("offshore_jurisdiction_flag")
    return (
        "approve"
        if passed and not flagged and facts["bank_verification_status"] == "Verified"
        else "escalate"
    )
