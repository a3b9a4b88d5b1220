"""Tables of results. `registry.table` declares one."""
