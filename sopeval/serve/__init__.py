"""`sopeval serve`: the step server of the evaluation, for real agents. docs/serving.md describes it."""
