"""What `reference` is in the running-sum task: a scripted executor that never errs."""

import json
from collections.abc import Sequence

from sopeval.horizon.prompts import DICTIONARY_HEADING, tagged
from sopeval.horizon.reading import read_total
from sopeval.models.reference import ReferenceModel
from sopeval.records import Message
from sopeval.tools.tool import ToolSpec


class Adder(ReferenceModel):
    """It knows only what the conversation shows, so it also checks that the prompt is enough."""

    def __init__(self) -> None:
        super().__init__({})

    def next_message(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
        dictionary = json.loads(
            messages[0]["content"].partition(f"{DICTIONARY_HEADING}\n")[2].partition("\n")[0]
        )
        keys = messages[-1]["content"].partition("\n")[0].split(", ")
        before = read_total(messages[-2]["content"]).total if len(messages) > 2 else 0
        return {"role": "assistant", "content": tagged((before or 0) + sum(dictionary[key] for key in keys))}
