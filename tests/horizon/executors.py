"""Test executors for the running sum, which know only what a request shows them."""

import json
import re
from random import Random

from tests.support.endpoint import say


class Conversation:
    def __init__(self, request):
        system, *rest = (message["content"] for message in request["messages"])
        dictionary = json.loads(re.findall(r"^\{.*\}$", system, re.MULTILINE)[-1])
        self.keys = [text.partition("\n")[0].split(", ") for text in rest[::2]]
        self.added = [sum(dictionary[key] for key in keys) for keys in self.keys]
        self.totals = [0]
        for text in rest[1::2]:
            found = re.search(r"<answer>(-?\d+)</answer>", text)
            self.totals.append(int(found[1]) if found else self.totals[-1])
        self.turn = len(self.added)
        self.right = self.totals[-1] + self.added[-1]
        self.rng = Random(json.dumps(rest))

    @property
    def wrong_share(self):
        wrong = [
            now != was + added
            for was, now, added in zip(self.totals, self.totals[1:], self.added, strict=False)
        ]
        return sum(wrong) / max(1, len(wrong))


def answer(total):
    return say(f"<answer>{total}</answer>")


def erring(accuracy):
    """An executor whose chance of a right turn is `accuracy(conversation)`."""

    def respond(request):
        seen = Conversation(request)
        return answer(seen.right + (0 if seen.rng.random() < accuracy(seen) else 1000))

    return respond


def horizon(cli, server, flags):
    result = cli(f"horizon --model m --base-url {server.url} --out run {flags}")
    assert result.status == 0, result.err
    return result
