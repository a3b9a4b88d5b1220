"""Find inputs that give the answer away."""

from collections import Counter
from collections.abc import Iterator, Sequence

from scipy.stats import binom

from sopeval.core.values import canonical, normalize_name, number
from sopeval.domain.model import Task

# An input leaks if it alone removes this share of the majority guess's errors, beyond any chance.
_ERRORS_REMOVED = 0.4
_CHANCE = 0.001
_NEIGHBOURS = 2  # on each side


def leaks(tasks: list[Task]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield (column, message, task ids) for each input that predicts the answer on its own."""
    answers = [canonical(task.expected) for task in tasks]
    total, majority = len(tasks), max(Counter(answers).values())
    for column in tasks[0].inputs:
        cells = [task.inputs[column] for task in tasks]
        right = max(
            _by_equal_cells(cells, answers), _by_nearby_numbers(cells, answers), _by_quoting(cells, tasks)
        )
        beyond_chance = binom.sf(right - 1, total, majority / total) < _CHANCE
        if beyond_chance and right - majority >= _ERRORS_REMOVED * (total - majority):
            message = (
                f"{column} alone predicts {right} of {total} answers; the majority guess gets {majority}."
            )
            yield column, message, []
        elif settled := _settling_cells(cells, answers):
            ids = [task.id for task, cell in zip(tasks, cells, strict=True) if cell in settled]
            shown = " or ".join(repr(cell[:40]) for cell in settled)
            message = f"{column} settles the answer of {len(ids)} tasks, where it is {shown}."
            yield column, message, ids


def _groups(cells: Sequence[str], answers: Sequence[object]) -> dict[str, Counter[object]]:
    groups: dict[str, Counter[object]] = {}
    for cell, answer in zip(cells, answers, strict=True):
        groups.setdefault(cell, Counter())[answer] += 1
    return groups


def _by_equal_cells(cells: Sequence[str], answers: Sequence[object]) -> int:
    """Count the answers predicted by the other tasks with the same cell. A unique id predicts none."""
    overall, groups = Counter(answers), _groups(cells, answers)

    def guess(cell: str, own: object) -> object:
        votes = groups[cell] - Counter([own]) or overall
        return max(votes, key=lambda answer: (votes[answer], overall[answer]))

    return sum(n for cell, group in groups.items() for own, n in group.items() if guess(cell, own) == own)


def _by_nearby_numbers(cells: Sequence[str], answers: Sequence[object]) -> int:
    """Count the answers predicted by their neighbours in numeric order, which finds any thresholds."""
    numbers = [number(cell) for cell in cells]
    if None in numbers or len(set(numbers)) < len(cells) / 10:  # few values: order within one is arbitrary
        return 0
    ordered = [answers[i] for i in sorted(range(len(cells)), key=lambda i: numbers[i] or 0)]
    right = 0
    for i, own in enumerate(ordered):
        near = ordered[max(0, i - _NEIGHBOURS) : i] + ordered[i + 1 : i + 1 + _NEIGHBOURS]
        if near and Counter(near).most_common(1)[0][0] == own:
            right += 1
    return right


def _by_quoting(cells: Sequence[str], tasks: list[Task]) -> int:
    """Count the cells that spell out their task's label, and no other."""
    if len(tasks[0].expected) > 1:
        return 0
    labels = [_words(str(*task.expected.values())) for task in tasks]
    known = set(labels)
    return sum(
        label in (text := _words(cell)) and all(other in label for other in known if other in text)
        for cell, label in zip(cells, labels, strict=True)
    )


def _words(text: str) -> str:
    return f"_{normalize_name(text)}_"


def _settling_cells(cells: Sequence[str], answers: Sequence[object]) -> list[str]:
    """Return the values that occur with one answer only, too often for chance even among many columns."""
    overall, groups = Counter(answers), _groups(cells, answers)
    return [
        cell
        for cell, group in groups.items()
        if len(group) == 1
        and len(groups) * (overall[next(iter(group))] / len(cells)) ** group.total() < _CHANCE / 100
    ]
