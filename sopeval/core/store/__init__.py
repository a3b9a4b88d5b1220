"""Read and write the run folder, as docs/run-folder.md describes it."""
