"""Redact API keys and other secrets from errors and replies, in which providers and tools echo them."""

import json
import os
import re
from functools import partial
from urllib.parse import quote

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST = 6
_MASK = "[redacted]"
_declared: set[tuple[str, str]] = set()


def declare_secret(name: str, value: str) -> None:
    """Have every later `Redactor` hide a value that a setting names, whatever its variable is called."""
    _declared.add((name, value.strip()))


class Redactor:
    def __init__(self, variable: str | None = None) -> None:
        secrets = [value for _, value in _declared if len(value) >= _SHORTEST]
        keys = [value for name, value in _declared if _like_a_key(value) and _SECRET_NAME.search(name)]
        for name, raw in os.environ.items():
            value = raw.strip()
            if len(value) >= _SHORTEST and (name == variable or _SECRET_NAME.search(name)):
                secrets.append(value)
            if _like_a_key(value) and (name == variable or name.endswith("_API_KEY")):
                keys.append(value)
        self.error = partial(_without, _spellings(secrets))
        self.reply = partial(_without, _spellings(keys))


def _like_a_key(value: str) -> bool:
    """True for what surely is a key. A reply is not changed for a stand-in such as "anything"."""
    return len(value) >= 16 or (len(value) >= 8 and not (value.isalpha() or value.isdigit()))


def _spellings(values: list[str]) -> list[str]:
    found = set(values)
    for value in values:
        found |= {quote(value, safe="", errors="replace"), json.dumps(value)[1:-1], value.replace("/", "\\/")}
    return sorted(found, key=len, reverse=True)


def _without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, _MASK)
    return text
