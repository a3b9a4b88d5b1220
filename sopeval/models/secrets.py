"""Read API keys, and redact them from errors and replies, in which providers echo them."""

import json
import os
import re
from functools import partial
from urllib.parse import quote

from sopeval.core.errors import UsageError

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST = 6
_MASK = "[redacted]"


def read_key(variable: str, required: bool) -> str | None:
    key = os.environ.get(variable, "").strip()
    if required and not key:
        named = variable if variable.isupper() else "a variable"  # it may be the key itself, given by mistake
        raise UsageError(f"--api-key-env names {named}, which is not set. Export the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that no key has. Export the key again.")
    return key or None


class Redactor:
    def __init__(self, variable: str | None) -> None:
        secrets, keys = [], []
        for name, raw in os.environ.items():
            value = raw.strip()
            if len(value) >= _SHORTEST and (name == variable or _SECRET_NAME.search(name)):
                secrets.append(value)
            # A reply is changed only for what surely is a key, and not for a stand-in such as "anything".
            like_a_key = len(value) >= 16 or (len(value) >= 8 and not (value.isalpha() or value.isdigit()))
            if like_a_key and (name == variable or name.endswith("_API_KEY")):
                keys.append(value)
        self.error = partial(_without, _spellings(secrets))
        self.reply = partial(_without, _spellings(keys))


def _spellings(values: list[str]) -> list[str]:
    found = set(values)
    for value in values:
        found |= {quote(value, safe="", errors="replace"), json.dumps(value)[1:-1], value.replace("/", "\\/")}
    return sorted(found, key=len, reverse=True)


def _without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, _MASK)
    return text
