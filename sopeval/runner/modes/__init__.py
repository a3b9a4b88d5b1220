"""Delivery modes. A mode says only what the model sees, and when."""
