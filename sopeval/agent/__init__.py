"""The one agent loop, which serves every mode and every model."""
