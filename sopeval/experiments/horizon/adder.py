"""What `reference` is in the running-sum task: a scripted executor that never errs."""

import json
from collections.abc import Sequence

from sopeval.core.records import Message
from sopeval.core.tools import ToolSpec
from sopeval.experiments.horizon.prompts import DICTIONARY_HEADING, tagged
from sopeval.experiments.horizon.reading import read_total
from sopeval.runner.reference_agent import ReferenceModel


class SumReference(ReferenceModel):
    """It knows only what the conversation shows, so it also checks that the prompt is enough."""

    def next_message(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
        dictionary = json.loads(
            messages[0]["content"].partition(f"{DICTIONARY_HEADING}\n")[2].partition("\n")[0]
        )
        keys = messages[-1]["content"].partition("\n")[0].split(", ")
        before = read_total(messages[-2]["content"]).total if len(messages) > 2 else 0
        return {"role": "assistant", "content": tagged((before or 0) + sum(dictionary[key] for key in keys))}
