"""Mock tools for the built-in domains, with SOP-Bench's names, arguments and results."""
