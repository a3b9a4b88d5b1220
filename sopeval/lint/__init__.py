"""Find the faults in an SOP and its domain that can be seen without a model: docs/lint.md."""

from sopeval.lint.check import lint_path, lint_text, refuse_errors
from sopeval.lint.finding import Finding

__all__ = ["Finding", "lint_path", "lint_text", "refuse_errors"]
