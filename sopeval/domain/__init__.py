"""A domain: an SOP, its tools, its tasks and their ground truth."""
