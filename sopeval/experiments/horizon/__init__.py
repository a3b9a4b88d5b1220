"""How long a procedure a model can execute: docs/horizon.md."""
