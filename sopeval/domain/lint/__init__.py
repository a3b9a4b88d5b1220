"""Find the faults in an SOP and its domain that can be seen without a model: docs/lint.md."""
