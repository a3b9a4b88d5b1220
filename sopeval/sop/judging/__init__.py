"""Decide whether an agent followed an SOP: `judge` for a finished trajectory, and `guard` live."""
