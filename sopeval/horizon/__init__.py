"""Experiments on why a model fails an SOP: it does not know what to do, or it cannot keep doing it."""
