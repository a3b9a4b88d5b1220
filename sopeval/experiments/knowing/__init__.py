"""Knowing against doing: what a model says, plans and does on the same tasks."""
