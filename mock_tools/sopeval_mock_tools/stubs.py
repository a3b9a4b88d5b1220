"""SOP-Bench offers tools that do nothing. They stay, since choosing among tools is part of a task."""

from sopeval import Tool
from sopeval.authoring import make_tool


def stub(name: str, description: str, **arguments: object) -> Tool:
    """A tool that checks its arguments' names and types, and returns null."""
    return make_tool(name, description, arguments, lambda data, given: None)
