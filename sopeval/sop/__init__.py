"""The SOP language: its parser, the engine that says what an SOP means, and the monitor."""
