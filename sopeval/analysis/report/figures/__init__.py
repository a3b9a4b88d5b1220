"""Figures, drawn from tables. `base.figure` declares one."""
