"""Find the steps at which a run loses its points. It reads records only: docs/improving.md."""
