import re
from collections.abc import Iterator
from datetime import datetime, timedelta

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


def _license_left(facts: Facts) -> timedelta:
    return datetime.fromisoformat(facts["license_expiry_date"]) - datetime.fromisoformat(
        facts["date_of_entry"]
    )


@rules.output
def registration_ok(facts: Facts) -> bool:
    return facts["registration_status"] == "Active" and abs(_license_left(facts)).days <= LICENSE_WINDOW_DAYS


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
    return "approve" if passed and not _is_flagged(facts) else "escalate"


def _is_flagged(facts: Facts) -> bool:
    suspect = facts.yes("shell_company_suspected") or facts.yes("offshore_jurisdiction_flag")
    return suspect or facts["bank_verification_status"] != "Verified"


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original escalates by name only a bad tax id or an expired license, and ranks no outcome."""
    days_left = _license_left(facts).days
    stated = not facts.yes("tax_id_ok") or days_left < -LICENSE_WINDOW_DAYS
    early = days_left > LICENSE_WINDOW_DAYS
    flagged = _is_flagged(facts) or not facts.yes("owners_ok") or facts["registration_status"] != "Active"
    if not facts.yes("contact_ok"):
        if stated or flagged:
            yield "contact_details_come_first"
    elif not stated:
        screenings = (
            each["sanction_check_status"][0]["status"] for each in facts.results("performSanctionsCheck")
        )
        if flagged:
            yield "findings_that_escalate"
        elif early:
            yield "license_window_runs_both_ways"
        elif "Pending" in screenings:
            yield "pending_is_no_match"
