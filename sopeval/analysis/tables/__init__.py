"""One file for each table or family of tables. `sopeval.analysis.registry` finds them."""
