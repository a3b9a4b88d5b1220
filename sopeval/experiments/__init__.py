"""Studies built on the runner. Each is whole in one place, with its tables and figures."""
