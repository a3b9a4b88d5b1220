from sopeval import Facts, Rules

rules = Rules()


@rules.added
def added_rules(facts: Facts) -> list[str]:
    """Return none: the original text decides every task."""
    return []
