"""Have a model revise an SOP on `dev`, and score the winner once on `test`: docs/improving.md."""
