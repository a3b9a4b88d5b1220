"""Score the experiments of docs/horizon.md. Their tables are `tables/horizon*.py`."""
