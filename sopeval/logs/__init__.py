"""Read logs that others wrote, and say which conversations broke which line of an SOP."""
