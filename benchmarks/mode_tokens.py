"""Each mode's input tokens and cost as multiples of `prompt`'s, for two scripted executors.

    python benchmarks/mode_tokens.py [SOP_BENCH_DATA]

`reference` makes one call a turn, and the other batches its calls. The data is for the `sop.txt` of the plain
modes. Neither can follow that, so those modes are charged for `prompt`'s requests, with their own system
prompt.
"""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from batching_agent import BatchingModel

from sopeval.core.records import HARNESS_TOOLS, Message, TrialKey
from sopeval.core.tools import ToolSpec
from sopeval.models.base import CHARACTERS_PER_TOKEN, REFERENCE
from sopeval.runner.modes.registry import INFORMAL, MODES
from sopeval.runner.plan import SopPlan, make_plan
from sopeval.runner.reference_agent import ReferenceModel
from sopeval.runner.settings import RunSettings

TASKS = 10
# Prices, as multiples of that of an input token.
CACHED_PRICE, OUTPUT_PRICE = 0.1, 5
SHORTEST_CACHED_TOKENS = 1024
EXECUTORS = {"one call a turn": ReferenceModel, "batching": BatchingModel}

Request = list[str]
"""The tools, each message and the reply, as JSON."""


def tokens(text: str) -> float:
    return len(text) / CHARACTERS_PER_TOKEN


class PrefixCache:
    """A provider's cache, which holds whole messages, never expires, and is free to write to."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, ...]] = set()

    def charge(self, request: Request) -> Counter[str]:
        """Return a request's input tokens and cost, and cache each of its prefixes."""
        *sent, reply = request
        prefixes = [tuple(sent[: end + 1]) for end in range(len(sent))]
        sizes = list(accumulate(map(tokens, sent)))
        hits = (size for prefix, size in zip(prefixes, sizes, strict=True) if prefix in self._seen)
        cached = max((size for size in hits if size >= SHORTEST_CACHED_TOKENS), default=0)
        self._seen.update(prefixes)
        cost = sizes[-1] - cached + CACHED_PRICE * cached + OUTPUT_PRICE * tokens(reply)
        return Counter({"tokens": sizes[-1], "cost": cost})


def requests_of(plan: SopPlan, key: TrialKey, executor: type[ReferenceModel]) -> list[Request]:
    """Run a trial, and return its requests. Exit if the executor misses the answer or a tool."""
    requests = []

    class Recording(executor):
        def next_message(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
            reply = super().next_message(messages, tools)
            parts = [[tool.wire for tool in tools], *messages, reply]
            requests.append([json.dumps(part, ensure_ascii=False, separators=(",", ":")) for part in parts])
            return reply

    model = Recording([task_set.domain for task_set in plan.task_sets])
    trial, _ = asyncio.run(plan.run(key, {REFERENCE: model}))
    called = sorted(call.name for call in trial.tool_calls if call.name not in HARNESS_TOOLS)
    expected = sorted(call.name for step in trial.expected_steps for call in step.tool_calls)
    if key.mode not in INFORMAL and not (trial.correct and called == expected):
        sys.exit(f"{executor.__name__} fails {key.domain} {key.task_id} under {key.mode}.")
    return requests


def totals(plan: SopPlan, executor: type[ReferenceModel]) -> dict[str, dict[str, Counter[str]]]:
    """Return the tokens and cost by mode and domain. Each domain's first task only warms the cache."""
    spent: dict[str, dict[str, Counter[str]]] = {mode: {} for mode in plan.modes}
    for task_set in plan.task_sets:
        domain, caches = task_set.domain.name, {mode: PrefixCache() for mode in plan.modes}
        for place, task in enumerate(task_set.tasks):
            made = {}
            for mode in plan.modes:  # `prompt` is the first
                key = TrialKey(REFERENCE, domain, task.id, mode, 0)
                made[mode] = requests_of(plan, key, ReferenceModel if mode in INFORMAL else executor)
                if mode in INFORMAL:
                    made[mode] = [[*made[mode][0][:2], *request[2:]] for request in made["prompt"]]
                charged = sum(map(caches[mode].charge, made[mode]), Counter())
                if place:
                    spent[mode].setdefault(domain, Counter()).update(charged)
    return spent


def main() -> None:
    data = sys.argv[1] if sys.argv[1:] else None
    # The batching script does not load a skill.
    others = [mode for mode in MODES if mode not in ("prompt", "skill") and (data or mode not in INFORMAL)]
    asked = {"domains": ["all"], "tasks": "generated", "limit": TASKS + 1, "data": data, "lint": False}
    plan = make_plan(RunSettings(models=[{"name": REFERENCE}], modes=["prompt", *others], **asked))
    spent = {name: totals(plan, executor) for name, executor in EXECUTORS.items()}

    def cell(name: str, mode: str, measure: str) -> str:
        own, base = ([each[measure] for each in spent[name][m].values()] for m in (mode, "prompt"))
        ratios = [part / whole for part, whole in zip(own, base, strict=True)]
        return f"{sum(own) / sum(base):.2f} ({min(ratios):.1f}-{max(ratios):.1f})"

    columns = [(measure, name) for measure in ("tokens", "cost") for name in EXECUTORS]
    print("| Mode |", " | ".join(f"{measure.capitalize()}, {name}" for measure, name in columns), "|")
    print(f"|---|{'---:|' * len(columns)}")
    for mode in others:
        print(f"| `{mode}` |", " | ".join(cell(name, mode, measure) for measure, name in columns), "|")


if __name__ == "__main__":
    main()
