from collections.abc import Iterator

from sopeval import Facts, Rules

rules = Rules()


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original registers a patient only at an "acceptable" risk, which it does not define."""
    is_high = "high" in (facts["life_style_risk_level"], facts["overall_risk_level"])
    if is_high and facts["user_registration"] == "success":
        yield "register_at_any_risk"
