"""What comes with a step that is handed over on its own: its place, an outline, and the facts so far."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name
from sopeval.sop.conditions import Unknown, render
from sopeval.sop.engine import Progress
from sopeval.sop.graph import END, earliest_ahead
from sopeval.sop.model import Branch, Sop, Step

# A step can use a fact without naming it ("add the four scores"), so this many are always kept.
RECENT_FACTS = 32
_NAME = re.compile(r"`([^`\n]+)`|([\w-]+)")
_ITEM = re.compile(r"^Steps .*?: item [0-9]+ of [0-9]+, where `([^`]+)` is (.*)\.$", re.MULTILINE)
_TAKEN = re.compile(r"^Next line ([0-9]+) has been taken ([0-9]+) of", re.MULTILINE)


def headed(step: Step, sop: Sop, notes: Sequence[str] = ()) -> str:
    """Return a step as it is handed over on its own."""
    return "\n".join([f"Step {step.number} of {len(sop.steps)}", *notes, "", step.text])


def passed_over(number: int) -> str:
    """Return what a verifying server gives in place of a step that is not to be done."""
    return f'A Next line or an empty list passes over step {number}. Report it with step_output "skipped".'


def whereabouts(progress: Progress) -> list[str]:
    """Return lines that say which item of each loop the due step is for, and how often it has gone back."""
    notes = [
        f"Steps {loop.first} to {loop.last} come once for each item of `{loop.source}`: item {place + 1} of "
        f"{len(values)}, where `{loop.item}` is {json.dumps(values[place], ensure_ascii=False)}."
        for loop, place, values in progress.items
        if not isinstance(values, Unknown)
    ]
    return notes + [
        f"Next line {line} has been taken {progress.repeats.get(branch, 0)} of its {branch.limit} times."
        for line, branch in enumerate(progress.step.branches if progress.step else (), 1)
        if branch.limit is not None
    ]


def read_whereabouts(text: str, step: Step) -> tuple[dict[str, Json], dict[Branch, int]]:
    """Return the items and the counts that `whereabouts` wrote above a step."""
    above = text.partition(f"\n### {step.number}.")[0]
    items = {name: json.loads(value) for name, value in _ITEM.findall(above)}
    return items, {step.branches[int(line) - 1]: int(count) for line, count in _TAKEN.findall(above)}


def outline(sop: Sop) -> str:
    """Return the titles and Next lines of the steps after the first."""
    lines = []
    for step in sop.steps[1:]:
        lines.append(f"- Step {step.number}: {step.title}")
        if loop := step.loop:
            lines.append(f"  - For each `{loop.item}` in `{loop.source}`, steps {loop.first} to {loop.last}.")
        lines += (f"  - {_spelled(branch)}" for branch in step.branches)
    return (
        "\n".join(["Outline of the steps ahead. Each is released in full in its turn:", *lines])
        if lines
        else ""
    )


def _spelled(branch: Branch) -> str:
    settings = ", ".join(f"`{name}` = `{value}`" for name, value in branch.finish_with)
    action = (
        f"finish with {settings}" if settings else "go on to the next item" if branch.next_item else "finish"
    )
    if branch.go_to:
        bound = branch.limit
        action = (
            f"go to step {branch.go_to}"
            if bound is None
            else f"go back to step {branch.go_to}, at most `{bound}` times"
        )
    return f"{f'If {render(branch.conditions)}' if branch.conditions else 'Otherwise'}, {action}."


def names_in(text: str) -> list[str]:
    return list(dict.fromkeys(quoted or bare for quoted, bare in _NAME.findall(text)))


class CarriedFacts:
    """What a fresh context is told of earlier steps, the newest last."""

    def __init__(self, sop: Sop, specs: Mapping[str, ToolSpec]) -> None:
        self.values: dict[str, Json] = {}
        self.by_server: set[str] = set()
        """The normalized names of those that the server read from a result or a Next line."""
        self._sop, self._specs = sop, specs
        self._items: dict[str, Mapping[str, Json]] = {}  # those of the loops that each fact was learned in

    def of_other_items(self, items: Mapping[str, Json]) -> list[str]:
        """Return lines that say which facts were learned for other items of a loop than these."""
        groups: dict[str, list[str]] = {}
        for name in self.values:
            others = {item: value for item, value in self._items[name].items() if items.get(item) != value}
            if where := " and ".join(
                f"`{n}` was {json.dumps(v, ensure_ascii=False)}" for n, v in others.items()
            ):
                groups.setdefault(where, []).append(f"`{name}`")
        return [
            f"These facts were last set when {where}: {', '.join(names)}." for where, names in groups.items()
        ]

    def add(
        self,
        learned: Mapping[str, Json],
        following: Step | None,
        items: Mapping[str, Json],
        by_server: Iterable[str] = (),
    ) -> None:
        """Add facts, and drop old ones that nothing ahead names, so that tokens grow linearly with steps."""
        self._items |= dict.fromkeys(learned, items)
        self.values = {name: value for name, value in self.values.items() if name not in learned} | dict(
            learned
        )
        self.by_server = (self.by_server - set(map(normalize_name, learned))).union(
            map(normalize_name, by_server)
        )
        for name in list(self.values)[:-RECENT_FACTS]:
            ahead = self._earliest_ahead.get(following.number if following else END, 1)
            if self._last_named.get(normalize_name(name), 0) < ahead:
                del self.values[name]

    @cached_property
    def _earliest_ahead(self) -> dict[int, int]:
        return earliest_ahead(self._sop)

    @cached_property
    def _last_named(self) -> dict[str, int]:
        last: dict[str, int] = {}
        for step in self._sop.steps:
            specs = [self._specs[use.name] for use in step.tools if use.name in self._specs]
            arguments = [name for spec in specs for name in spec.arguments]
            last |= {normalize_name(name): step.number for name in [*names_in(step.text), *arguments]}
        return last | {normalize_name(name): len(self._sop.steps) + 1 for name in self._sop.answer_fields}
