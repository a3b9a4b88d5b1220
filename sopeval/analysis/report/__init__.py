"""Give tables a format."""
