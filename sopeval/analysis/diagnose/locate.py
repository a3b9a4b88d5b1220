"""Locate a fault that no single trial shows, by setting the lost cases against the won ones.

When a rule is wrong, a faithful executor follows it too, and only the label disagrees. The step to blame
is one that could have led to the label, and whose values best tell the lost cases from the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sopeval.analysis.diagnose.attempt import in_words
from sopeval.analysis.diagnose.cases import Case
from sopeval.analysis.diagnose.conditions import Columns
from sopeval.analysis.diagnose.patterns import Pattern, Search
from sopeval.analysis.diagnose.route import is_judged
from sopeval.analysis.diagnose.suspects import Suspect, Suspects
from sopeval.core.values import canonical
from sopeval.sop.model import Branch, Sop

_CONVINCING_BITS = 6
_CLOSE_BITS = 2
# A tool's wrong results can explain any losses among the tasks that got them, so they need more evidence.
_TOOL_BITS = 3
_MOST_SHOWN = 2
_MOST_CASES = 2000  # of the lost and of the won, since the search's memory grows with their square
_NO_PATTERN = "No pattern sets these tasks apart, so this is only the step that gave the answer."


@dataclass(frozen=True)
class Located:
    suspect: Suspect
    evidence: str


@dataclass(frozen=True)
class _Theory:
    suspect: Suspect
    patterns: list[Pattern]
    accounts: int
    """The lost cases that the suspect could account for."""

    @property
    def score(self) -> float:
        return sum(pattern.score for pattern in self.patterns) - _TOOL_BITS * self.suspect.is_tool

    @property
    def is_convincing(self) -> bool:
        return sum(max(0, pattern.gain) for pattern in self.patterns) >= _CONVINCING_BITS

    @property
    def rank(self) -> tuple[float, ...]:
        """Where the evidence is even, the later step had the last word."""
        return round(self.score, 6), self.accounts.bit_count(), self.suspect.step


def locate(sop: Sop, lost: Sequence[Case], won: Sequence[Case], *, systematic: bool) -> list[Located]:
    """A suspect for each lost case. `systematic` says that they cannot be a model's random slips."""
    suspects = list(map(Suspects(sop, won, systematic).of, lost))
    inquiry = BlameSearch(sop, lost[:_MOST_CASES], won[:_MOST_CASES], suspects[:_MOST_CASES])
    found: dict[int, Located] = {}
    chosen: dict[Suspect, Located] = {}
    while left := [case for case in range(len(inquiry.suspects)) if case not in found]:
        best, *others = inquiry.theories(sum(1 << case for case in left))
        # One fault is likelier than two, so a further suspect needs evidence of its own.
        if not best.is_convincing and (chosen or not systematic):
            break
        located = chosen.setdefault(best.suspect, Located(best.suspect, inquiry.evidence(best, others)))
        found |= {c: located for c in left for p in best.patterns if (p.holds & best.accounts) >> c & 1}
    return [
        found.get(case)
        or next((chosen[s] for s in chosen if s in possible), Located(possible[0], _NO_PATTERN))
        for case, possible in enumerate(suspects)
    ]


class BlameSearch:
    """Cases are numbered with the lost ones first, and sets of them are bit masks."""

    def __init__(
        self, sop: Sop, lost: Sequence[Case], won: Sequence[Case], suspects: Sequence[list[Suspect]]
    ) -> None:
        self.suspects = suspects
        self._sop = sop
        self._cases = [*lost, *won]
        self._lost = (1 << len(lost)) - 1
        self._answers: dict[object, int] = defaultdict(int)
        self._exits: dict[int, dict[Branch | None, int]] = defaultdict(lambda: defaultdict(int))
        for number, case in enumerate(self._cases):
            self._answers[canonical(case.answer)] |= 1 << number
            for step, branch in case.route:
                self._exits[step.number][branch] |= 1 << number
        self._accounts: dict[Suspect, int] = defaultdict(int)
        for number, possible in enumerate(suspects):
            for suspect in possible:
                self._accounts[suspect] |= 1 << number
        self._columns = {suspect: self._columns_of(suspect) for suspect in self._accounts}

    def theories(self, left: int) -> list[_Theory]:
        """How well each suspect explains the lost cases that are left, the best first."""
        found = [self._theory(suspect, left) for suspect, cases in self._accounts.items() if cases & left]
        return sorted(found, key=lambda theory: theory.rank, reverse=True)

    def evidence(self, best: _Theory, others: Sequence[_Theory]) -> str:
        strongest = sorted(best.patterns, key=lambda pattern: -pattern.score)[:_MOST_SHOWN]
        sentences = [self._in_words(p) for p in strongest if p.gain > 0 or p is strongest[0]]
        if not best.is_convincing and others and others[0].score > best.score - _CONVINCING_BITS:
            sentences.append("The evidence is weak: run more tasks.")
        close = {other.suspect.step for other in others if other.score > best.score - _CLOSE_BITS}
        if steps := sorted(close - {best.suspect.step}):
            sentences.append(f"Step {' or '.join(map(str, steps))} would explain it about as well.")
        return " ".join(sentences)

    def _columns_of(self, suspect: Suspect) -> Columns:
        rows = {
            number: {v: value for v, value in row.items() if not suspect.is_tool or v.origin == "fetched"}
            for number, case in enumerate(self._cases)
            if (row := case.values.get(suspect.step))
        }
        return Columns(self._sop.steps[suspect.step - 1], rows)

    def _theory(self, suspect: Suspect, left: int) -> _Theory:
        step, accounts = self._sop.steps[suspect.step - 1], self._accounts[suspect] & left
        decides = not suspect.is_tool and (bool(step.branches) or any(o.is_answer for o in step.outputs))
        judges = suspect.is_tool or any(is_judged(step, output) for output in step.outputs)
        rate = left.bit_count() / (left.bit_count() + len(self._cases) - len(self.suspects) + 1)
        patterns: list[Pattern] = []
        for exited in self._exits[step.number].values():
            lost = accounts & exited
            groups = [cases & (left | ~self._lost) for cases in self._answers.values() if cases & lost]
            # One fault may show in one way for each answer, or in the same way for all.
            choices = []
            for parts in ([[group] for group in groups], [groups] * (len(groups) > 1)):
                searches = (Search(part, left, rate, exited, lost, decides, judges) for part in parts)
                choices.append(
                    [p for search in searches if (p := search.best(self._columns[suspect])).score > 0]
                )
            patterns += max(choices, key=lambda choice: sum(pattern.score for pattern in choice))
        return _Theory(suspect, patterns, accounts)

    def _in_words(self, pattern: Pattern) -> str:
        lost = [case for number, case in enumerate(self._cases) if (pattern.holds & self._lost) >> number & 1]
        usual = Counter(_clash(case) for case in lost).most_common(1)[0][0]
        where = " and ".join(f"{each.variable.name} {each.words}" for each in pattern.conditions)
        opening = f"Where {where}" if where else "On this path"
        sentence = f"{opening}, {len(lost)} of {pattern.holds.bit_count()} tasks are lost"
        if rest := pattern.rest.bit_count():
            also_lost = (pattern.rest & self._lost).bit_count()
            sentence += f", against {also_lost} of {rest} others with the same answer"
        return f"{sentence}; the commonest mistake is {usual}."


def _clash(case: Case) -> str:
    wrong, right = (case.rival, case.answer) if case.is_right else (case.answer, case.rival)
    return f"{in_words(wrong)} for {in_words(right)}"
