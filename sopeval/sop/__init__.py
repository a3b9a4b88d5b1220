"""The SOP format: docs/sop-format.md."""
