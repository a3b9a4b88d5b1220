"""What every other package builds on: errors, values, files, records and the run folder."""
