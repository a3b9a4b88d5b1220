"""The first user message of a trial: the task's inputs and, in a fresh context, the facts so far."""

import json
from collections.abc import Mapping

from sopeval.core.values import Json

_HEADING = "Task:"
_FACTS = "Facts from earlier steps:"


def write_task(inputs: Mapping[str, str]) -> str:
    """One `name: value` line for each input. A value that a line cannot hold as it is gets JSON quotes."""

    def shown(value: str) -> str:
        plain = value and value.isprintable() and value == value.strip() and not value.startswith('"')
        return value if plain else json.dumps(value, ensure_ascii=False)

    return "\n".join([_HEADING, *(f"{name}: {shown(value)}" for name, value in inputs.items())])


def read_task(message: str) -> tuple[dict[str, str], str]:
    """The inputs in a message that starts with `write_task`'s text, and whatever follows them."""
    task, _, rest = message.partition("\n\n")
    pairs = (line.partition(": ") for line in task.split("\n")[1:])
    return {name: json.loads(value) if value.startswith('"') else value for name, _, value in pairs}, rest


def write_facts(facts: Mapping[str, Json]) -> str:
    """What earlier steps found, for a fresh context. Values are JSON, so that null is not the word."""
    lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts.items()]
    return "\n".join([_FACTS, *lines]) if lines else ""


def read_facts(text: str) -> tuple[dict[str, Json], str]:
    """The facts in a text that starts with `write_facts`'s, if it does, and whatever follows them."""
    if not text.startswith(_FACTS):
        return {}, text
    facts, _, rest = text.partition("\n\n")
    pairs = (line.partition(": ") for line in facts.split("\n")[1:])
    return {name: json.loads(value) for name, _, value in pairs}, rest
