"""The first user message of a trial: the task's inputs, and nothing else."""

import json
from collections.abc import Mapping

_HEADING = "Task:"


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
