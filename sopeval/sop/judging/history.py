"""A conversation's calls so far, indexed so that a rule finds the ones that it needs in constant time."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from sopeval.core.events import saw
from sopeval.core.records import ToolCall
from sopeval.core.results import payload, result_value
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name
from sopeval.sop.conditions import UNKNOWN, Truth, Values
from sopeval.sop.judging.arguments import arguments_of, holds_id, id_noun, id_text, is_same_id

Key = tuple[str | None, ...]
_MOST_RECORDS = 20  # that a call is compared with, where no argument's name says which it is about
_NO_NOUNS = ("details", "detail", "info", "data", "status", "record")


class Entry:
    """A call at its place. Its arguments and result are read only when they are needed."""

    __slots__ = ("_arguments", "_result", "_spec", "call", "place")

    def __init__(self, call: ToolCall, place: int, spec: ToolSpec | None) -> None:
        self.call, self.place, self._spec = call, place, spec
        self._arguments: dict[str, Json] | None = None
        self._result: Json = None

    @property
    def arguments(self) -> dict[str, Json]:
        if self._arguments is None:
            self._arguments = arguments_of(self.call, self._spec)
        return self._arguments

    @property
    def result(self) -> Json:
        """What the tool returned. It is UNKNOWN if the record lacks it, or has half an object."""
        if self._result is None:
            text = self.call.result
            value = UNKNOWN if text is None else result_value(text.strip())
            self._result = UNKNOWN if isinstance(value, str) and value.startswith('{"') else value
        return self._result

    def key(self, names: Sequence[str]) -> Key | None:
        """Return the ids in these arguments, or None if the record does not say what they were."""
        if not names:
            return ()
        arguments = self.arguments
        if len(names) == 1 and type(value := arguments.get(names[0])) is str:  # as most are
            return (value,)
        values = [arguments.get(name) for name in names]
        return None if UNKNOWN in values or not self.call.has_arguments else tuple(map(id_text, values))

    def ids(self) -> dict[str, str]:
        """Return the text of each argument that holds a value of its own."""
        texts = (
            (name, id_text(value)) for name, value in self.arguments.items() if not isinstance(value, dict)
        )
        return {name: text for name, text in texts if text is not None}

    def record_ids(self) -> dict[str, str]:
        """Return `ids`, also under the names that the result gives them, as `order_id` for `id`."""
        ids, fields = self.ids(), payload(self.result)
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if id_noun(name) and id_text(value) in ids.values():
                ids.setdefault(normalize_name(name), id_text(value) or "")
        return ids


class History:
    """The calls that have been observed. `writes` are the tools known to change things."""

    def __init__(self, specs: Mapping[str, ToolSpec], writes: Collection[str]) -> None:
        self.specs, self._writes = specs, writes
        self.entries: list[Entry] = []
        self.by_tool: dict[str, list[Entry]] = {}
        self._indexed: dict[object, int] = {}  # how many of its tool's calls each index holds
        self._by_key: dict[object, dict[tuple[bool, Key | None], list[Entry]]] = {}
        self._by_shape: dict[str, dict[tuple[str, ...] | None, list[tuple[dict[str, str], Entry]]]] = {}
        self._by_record: dict[object, dict[Key, dict[Key, list[Entry]]]] = {}

    def next_entry(self, call: ToolCall) -> Entry:
        return Entry(call, len(self.entries), self.specs.get(call.name))

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.by_tool.setdefault(entry.call.name, []).append(entry)

    def is_write(self, call: ToolCall) -> bool:
        return call.writes or call.name in self._writes

    def came_first(self, earlier: ToolCall, later: ToolCall) -> bool:
        """True if a call's result had come back, or it is a write that ran first in the same turn."""
        return saw(earlier, later) or ((earlier.ok or earlier.is_unlogged) and self.is_write(earlier))

    def with_key(self, tool: str, names: tuple[str, ...], key: Key | None, *, ok: bool) -> Sequence[Entry]:
        """Return a tool's calls with this `Entry.key`: those that succeeded, or else those that did not."""
        index = self._by_key.setdefault((tool, names), {})
        for entry in self._unindexed((tool, names), self.by_tool.get(tool, ())):
            index.setdefault((entry.call.ok, entry.key(names)), []).append(entry)
        return index.get((ok, key), ())

    def records(self, tool: str, entry: Entry) -> Iterator[tuple[bool, list[Entry]]]:
        """Yield a tool's calls about each record that a call may be about, and if a shared name links them.

        Calls that differ from it in an argument of the same name are about another record.
        """
        shapes, own = self._by_shape.setdefault(tool, {}), entry.ids()
        for earlier in self._unindexed(tool, self.by_tool.get(tool, ())):
            ids = earlier.record_ids()
            shapes.setdefault(tuple(sorted(ids)) if earlier.call.has_arguments else None, []).append(
                (ids, earlier)
            )
        for shape, members in shapes.items():
            shared = tuple(name for name in shape or () if name in own)
            index = self._by_record.setdefault((tool, shape, shared), {})
            for ids, earlier in self._unindexed((tool, shape, shared), members):
                records = index.setdefault(tuple(ids[name] for name in shared), {})
                record = tuple(ids[name] for name in shape or ())
                records[record] = calls = records.pop(record, [])  # so that the latest comes last
                calls.append(earlier)
            found = index.get(tuple(own[name] for name in shared), {}).values()
            yield from ((bool(shared), calls) for calls in islice(reversed(found), _MOST_RECORDS))

    def _unindexed(self, index: object, items: Sequence[Json]) -> Sequence[Json]:
        start, self._indexed[index] = self._indexed.get(index, 0), len(items)
        return items[start:]


def likeliest(entry: Entry, lookups: list[tuple[bool, Entry]], facts: Values) -> list[Entry]:
    """Return the lookups that a call rests on: the latest that is linked to it, or else all that may be."""
    if len(lookups) == 1:
        return [lookups[0][1]]
    ids = [value for name, value in entry.arguments.items() if _noun(name, entry) is not None]
    values = {text for text in entry.ids().values() if not text.isdigit()}.union(map(id_text, ids))
    for linked in (
        (each for is_linked, each in lookups if is_linked and is_about(each, entry) is True),
        (each for _, each in lookups if not values.isdisjoint(each.ids().values())),
        (each for _, each in lookups if any(holds_id(payload(each.result), value) for value in ids)),
        (each for _, each in lookups if any(is_same_id(facts.get(n), v) for n, v in each.arguments.items())),
    ):
        if latest := max(linked, key=lambda each: each.place, default=None):
            return [latest]
    return sorted((each for _, each in lookups), key=lambda each: -each.place)


def is_about(lookup: Entry, entry: Entry) -> Truth:
    """UNKNOWN if a call names an order, say, and a lookup of an order shows no sign of that one."""
    if not (lookup.call.has_arguments and entry.call.has_arguments):
        return UNKNOWN
    for name, value in entry.arguments.items():
        if name in lookup.arguments:
            if UNKNOWN in (value, lookup.arguments[name]):
                return UNKNOWN
        elif (noun := _noun(name, entry)) is not None and value is not None and lookup.arguments:
            fields = payload(lookup.result)
            nouns = {_tool_noun(lookup.call.name), *map(id_noun, lookup.call.arguments)}
            is_named = (
                isinstance(fields, dict)
                and noun in map(id_noun, fields)
                and not lookup.ids().keys() & entry.ids()
            )
            if (noun in nouns or not noun or is_named) and not holds_id(
                [lookup.call.arguments, fields], value
            ):
                return UNKNOWN
    return True


def _noun(name: str, entry: Entry) -> str | None:
    """Return `id_noun` of a call's argument. That of a bare `id` is in the tool's name, if anywhere."""
    written = next((own for own in entry.call.arguments if normalize_name(own) == name), name)
    noun = id_noun(written)
    return _tool_noun(entry.call.name) if noun == "" else noun


@lru_cache(maxsize=1024)
def _tool_noun(tool: str) -> str:
    """Return what a tool's name says it acts on: `order` for `get_order_details`."""
    words = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", tool)).partition("_by_")[0].split("_")
    return next((word for word in reversed(words[1:]) if word not in _NO_NOUNS), "")
