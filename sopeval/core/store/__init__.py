"""The run folder: docs/run-folder.md."""
