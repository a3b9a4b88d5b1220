"""The failures that are meant to be read: by the user, or by the model."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad input from the user. The message is one line that names the cause and the fix."""


class ToolError(Exception):
    """A tool could not give a result. The message goes back to the model and the trial goes on."""


class BadCall(ToolError):
    """A tool error that the caller could mend: an unknown tool or id, or a wrong argument."""


def innermost(error: Exception) -> Exception:
    """The MCP client's task groups wrap whatever is raised inside them."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Refuse a name that is not among the known ones, and offer the nearest."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, such as the escape that starts a colour code, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def notice(text: str) -> None:
    """Write one line to stderr."""
    print(printable(" ".join(text.split())), file=sys.stderr)
