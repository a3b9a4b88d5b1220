"""Adapters that make every kind of model look the same to the agent loop."""
