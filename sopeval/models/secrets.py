"""Read API keys from the environment."""

import os

from sopeval.core.errors import UsageError


def read_key(variable: str, required: bool) -> str | None:
    key = os.environ.get(variable, "").strip()
    if required and not key:
        named = variable if variable.isupper() else "a variable"  # it may be the key itself, given by mistake
        raise UsageError(f"--api-key-env names {named}, which is not set. Export the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that no key has. Export the key again.")
    return key or None
