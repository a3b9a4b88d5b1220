"""Define the errors that a user or a model reads, and write notices to the terminal."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UsageError(Exception):
    """Bad input, such as a setting or a file. Catch it to show its one line: the cause and the fix.

    Example:
        try:
            trials = sopeval.load_trials("runs/first")
        except sopeval.UsageError as error:
            print(error)
    """


class ToolError(Exception):
    """Raise it in a tool that was called rightly but failed. The model sees the message and carries on.

    Example:
        raise ToolError("The credit bureau is not answering.")
    """


class BadCall(ToolError):
    """The `ToolError` to raise for a fault that the caller could mend: an unknown id or a wrong argument.

    Example:
        raise BadCall(f"No order has the id {order_id!r}.")
    """


def innermost(error: Exception) -> Exception:
    """Return the first error inside nested exception groups, as the MCP client raises them."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for a name that is not among the known ones, with the nearest as a hint."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


@contextmanager
def explain_os_error(problem: str, fix: str) -> Iterator[None]:
    """Turn an OSError into a UsageError: the problem, the system's reason, and the fix."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{problem}: {error.strerror}. {fix}") from None


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, such as the start of a colour code, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def notice(text: str) -> None:
    """Write one line to stderr."""
    print(printable(" ".join(text.split())), file=sys.stderr)
