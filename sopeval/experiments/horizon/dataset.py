"""The running-sum task's data: a dictionary, and sequences of its keys, generated or read from files."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from random import Random

from pydantic import BaseModel, ValidationError

from sopeval.core.errors import UsageError
from sopeval.core.files import MEGABYTE, first_problem, read_text
from sopeval.core.values import Json

DICTIONARY_FILE, ROLLOUTS_FILE = "dictionary.json", "test.jsonl"
MOST_STEPS = 50_000  # the length of a published rollout
_LARGEST_VALUE = 10**9
_WORDS = """
    acorn alley amber anvil apron arrow attic badge bagel barge basin beach berry bison blade bloom
    brick brook broom cabin camel canal canoe cedar chalk chess cider cliff cloak cloud coral crane
    crate daisy diary dough eagle easel elbow ember fable fence ferry flame flask flute forge frost
    glove goose grape grove hazel hedge heron honey ivory jewel kayak knife ladle lemon lilac linen
    llama mango maple marsh melon moose mural oasis olive onion otter panda peach pearl piano plank
    quilt raven ridge river robin salad scarf shelf spoon stone straw thorn tiger torch tulip valve
    wagon whale wheat zebra
"""


@dataclass(frozen=True)
class Turn:
    keys: list[str]
    values: list[int]


@dataclass(frozen=True)
class SumDataset:
    """A dictionary and each sample's keys.

    Every model and experiment gets the same keys, and a longer rollout extends a shorter one.
    """

    dictionary: dict[str, int]
    samples: int
    seed: int
    published: list[list[str]] | None = None
    """Each sample's keys, where they were read from a file."""

    @property
    def most_steps(self) -> int:
        """Return the number of keys in the shortest sample."""
        return min(map(len, self.published)) if self.published else MOST_STEPS

    def turns(self, sample: int, count: int, keys_per_turn: int) -> list[Turn]:
        """Return a sample's first `count` turns. If its keys run out, the last turn is short."""
        steps = count * keys_per_turn
        if self.published:
            keys = self.published[sample][:steps]
        else:
            keys = Random(f"rollout/{self.seed}/{sample}").choices(list(self.dictionary), k=steps)
        groups = (keys[start : start + keys_per_turn] for start in range(0, len(keys), keys_per_turn))
        return [Turn(group, [self.dictionary[key] for key in group]) for group in groups]


def generate_dataset(samples: int, seed: int) -> SumDataset:
    rng = Random(f"dictionary/{seed}")
    return SumDataset({word: rng.randint(-99, 99) for word in _WORDS.split()}, samples, seed)


class _RolloutLine(BaseModel):
    input: list[str]
    values: list[int] | None = None
    output: list[int] | None = None


def read_dataset(folder: Path, samples: int, seed: int) -> SumDataset:
    """Return the first `samples` rollouts in a folder, after validating the whole file."""
    for name in (DICTIONARY_FILE, ROLLOUTS_FILE):
        if not (folder / name).is_file():
            raise UsageError(
                f"--dataset: there is no {folder / name}. "
                f"Name the folder that holds {DICTIONARY_FILE} and {ROLLOUTS_FILE}."
            )
    dictionary = _read_dictionary(folder / DICTIONARY_FILE)
    kept = [keys for n, keys in enumerate(_read_keys(folder / ROLLOUTS_FILE, dictionary)) if n < samples]
    if not kept:
        raise UsageError(f"{folder / ROLLOUTS_FILE} has no rollouts. Give it one JSON object a line.")
    return SumDataset(dictionary, len(kept), seed, kept)


def _read_dictionary(path: Path) -> dict[str, int]:
    try:
        pairs = json.loads(read_text(path, MEGABYTE), object_pairs_hook=tuple)  # to see a key stand twice
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Mend it.") from None
    if not isinstance(pairs, tuple) or not pairs:
        raise UsageError(f'{path} is not an object of words and their values. Write it like {{"maple": 12}}.')
    dictionary: dict[str, int] = {}
    for written, given in pairs:
        if not (word := _normalize_key(written)) or "," in word or not word.isprintable():
            raise UsageError(f"{path}: the key {word[:40]!r} cannot stand in a list of keys. Use a word.")
        if (value := _whole_number(given)) is None:
            raise UsageError(f"{path}: the value of {word!r} is not a whole number under 10^9. Mend it.")
        if dictionary.setdefault(word, value) != value:
            raise UsageError(f"{path}: the key {word!r} has two values. Remove one.")
    return dictionary


@lru_cache(maxsize=4096)
def _normalize_key(written: str) -> str:
    """Return a key in NFC, since macOS and Windows tools encode accents differently."""
    return unicodedata.normalize("NFC", written.strip())


def _whole_number(value: Json) -> int | None:
    """Return the integer written as `12`, `12.0` or `"12"`, or None for any other value."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    usable = not isinstance(value, bool) and abs(number) < _LARGEST_VALUE and number.is_integer()
    return int(number) if usable else None


def _read_keys(path: Path, dictionary: dict[str, int]) -> Iterator[list[str]]:
    for number, text in enumerate(read_text(path, 512 * MEGABYTE).split("\n"), 1):
        if not (text := text.lstrip("\ufeff").strip()):
            continue
        place = f"{path}, line {number}"
        try:
            line = _RolloutLine.model_validate_json(text)
            keys = list(map(_normalize_key, line.input))
            values = [dictionary[key] for key in keys]
        except ValidationError as error:
            raise UsageError(f"{place}: {first_problem(error)}. Mend or remove that line.") from None
        except KeyError as lacking:
            raise UsageError(
                f"{place}: {DICTIONARY_FILE} lacks the key {lacking}. Add it, or use the matching dictionary."
            ) from None
        if not values:
            raise UsageError(f"{place}: `input` has no keys. Mend or remove that line.")
        _check_field(place, "values", line.values, values, keys)
        _check_field(place, "output", line.output, list(accumulate(values)), keys)
        yield keys


def _check_field(place: str, name: str, given: list[int] | None, right: list[int], keys: list[str]) -> None:
    """Raise UsageError if a line's optional field disagrees with the dictionary."""
    if given is None or given == right:
        return
    if len(given) != len(right):
        raise UsageError(f"{place}: `{name}` has {len(given)} items, and `input` {len(right)}. Mend it.")
    step = next(n for n, value in enumerate(given) if value != right[n])
    raise UsageError(
        f"{place}: at step {step + 1} ({keys[step]!r}), `{name}` has {given[step]} where the dictionary "
        f"gives {right[step]}. Mend it, or use the matching dictionary."
    )
