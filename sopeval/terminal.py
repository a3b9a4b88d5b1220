"""Keep text from users and models from acting on a terminal."""

import sys


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, such as the escape that starts a colour code, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def notice(text: str) -> None:
    """Write one line to stderr."""
    print(printable(" ".join(text.split())), file=sys.stderr)
