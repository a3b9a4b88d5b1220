"""What a model is told in the running-sum task."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from sopeval.core.records import Message
from sopeval.experiments.horizon.dataset import Turn
from sopeval.experiments.measures import Prompt

DICTIONARY_HEADING = "The dictionary for the real task:"
_TOY = {"cat": 5, "dog": 2, "owl": -4, "fox": 17, "bee": -31, "elk": 8}
_DIRECT = "Reply with nothing but the new total, as an integer between <answer> and </answer>."
_WORKING = "Work step by step, then give the new total as an integer between <answer> and </answer>."


@dataclass(frozen=True)
class Wording:
    keys_per_turn: int
    cot: bool
    """Whether the model is asked to show its working (chain of thought)."""

    @property
    def prompt(self) -> Prompt:
        return "cot" if self.cot else "direct"

    @property
    def name(self) -> str:
        return f"{self.prompt}-keys{self.keys_per_turn}"

    def system(self, dictionary: Mapping[str, int]) -> Message:
        toy = {_unused(word, dictionary): value for word, value in _TOY.items()}
        brings = "one key" if self.keys_per_turn == 1 else f"{self.keys_per_turn} keys, separated by commas"
        parts = [
            f"You keep a running total, which starts at 0. Each user message brings {brings}. Look up each "
            "key in the dictionary, add its value to the total, and give the new total.",
            f"An example, with the dictionary {json.dumps(toy)}:\n{self._example(toy)}",
            f"{DICTIONARY_HEADING}\n{json.dumps(dictionary, ensure_ascii=False)}",
            f"The real task begins now, with a total of 0. {_WORKING if self.cot else _DIRECT}",
        ]
        return {"role": "system", "content": "\n\n".join(parts)}

    def question(self, turn: Turn) -> Message:
        return {"role": "user", "content": ", ".join(turn.keys) + (f"\n\n{_WORKING}" if self.cot else "")}

    def answer(self, turn: Turn, before: int, total: int) -> Message:
        """A reply as the model should write it. `total` may be wrong on purpose."""
        working = ""
        if self.cot:
            found = ", ".join(f"{key} is {value}" for key, value in zip(turn.keys, turn.values, strict=True))
            working = f"{found}. {_sum([before, *turn.values])} = {total}. "
        return {"role": "assistant", "content": working + tagged(total)}

    def _example(self, toy: Mapping[str, int]) -> str:
        words, total, lines = cycle(toy), 0, []
        for _ in range(4):
            keys = list(islice(words, min(self.keys_per_turn, 3)))
            turn = Turn(keys, [toy[key] for key in keys])
            reply = self.answer(turn, total, total := total + sum(turn.values))
            lines += [f"User: {', '.join(keys)}", f"You: {reply['content']}"]
        return "\n".join(lines)


def tagged(total: int) -> str:
    return f"<answer>{total}</answer>"


def _sum(terms: Sequence[int]) -> str:
    return " ".join([str(terms[0]), *(f"{'-' if term < 0 else '+'} {abs(term)}" for term in terms[1:])])


def _unused(word: str, dictionary: Mapping[str, int]) -> str:
    """An example must not give a real key a second value."""
    while word in dictionary:
        word += "s"
    return word
