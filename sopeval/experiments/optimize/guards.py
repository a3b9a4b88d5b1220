"""The checks that a revision must pass, however well it would score."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sopeval.core.values import canonical, normalize_name, number
from sopeval.domain.lint.check import lint_text
from sopeval.domain.model import Domain
from sopeval.domain.tools.tool import Row
from sopeval.experiments.optimize.splice import Refused
from sopeval.sop.model import Sop
from sopeval.sop.parser import parse_sop

_LONGEST_PLAIN_NUMBER = 5
_SHORTEST_CODE = 4
_SHORTEST_PROSE = 30
_MOST_QUOTED = 3


class TaskDetector:
    """Finds mentions of tasks in a text: an id, or a code or passage that only one task has."""

    def __init__(self, domain: Domain, rows: Sequence[Row], others: Sequence[Row] = ()) -> None:
        """Collect what identifies `rows`, leaving out values that `others` or the SOP also have."""
        counts = Counter(value for row in (*rows, *others) for value in set(row.values()))
        own = [
            value for row in rows for value in row.values() if counts[value] == 1 and _is_distinctive(value)
        ]
        ids = [row[domain.config.id_column] for row in rows]
        small = {name for name in ids if name.isdigit() and len(name) <= _LONGEST_PLAIN_NUMBER}
        names = {normalize_name(name) for name in (*ids, *own) if name not in small}
        # An id such as 15 may just as well be a threshold, so it counts only where it is called an id.
        for noun in (normalize_name(domain.config.id_column), "task", "case", "row"):
            names |= {f"{noun}{link}_{name}" for name in small for link in ("", "_is")}
        written = f"_{normalize_name(domain.sop.text)}_"
        self._names = [f"_{name}_" for name in names if name and f"_{name}_" not in written]

    def mentioned_in(self, text: str) -> bool:
        words = f"_{normalize_name(text)}_"
        return any(name in words for name in self._names)


def _is_distinctive(value: str) -> bool:
    """True for a long number, a code or a passage, which a general rule would not contain."""
    if number(value) is not None:
        return value.isdigit() and len(value) > _LONGEST_PLAIN_NUMBER
    return len(value) >= (_SHORTEST_CODE if re.search("[0-9]", value) else _SHORTEST_PROSE)


def check_revision(text: str, original: str, domain: Domain, path: Path, tasks: TaskDetector) -> Sop:
    """Return the parsed revision, or raise Refused. `original` is the text of the SOP's file."""
    # With --no-lint the original may have errors, which a revision of another step cannot mend.
    excused = {
        (found.rule, found.message)
        for found in lint_text(original, path, domain)
        if found.severity == "error"
    }
    findings = lint_text(text, path, domain)
    if errors := [f for f in findings if f.severity == "error" and (f.rule, f.message) not in excused]:
        raise Refused(" ".join(["It fails lint.", *(f"{f.message} {f.fix}" for f in errors[:_MOST_QUOTED])]))
    sop = parse_sop(text, path)
    if len(sop.steps) != len(domain.sop.steps):
        raise Refused("It changes the number of steps. Rewrite a step, and add none.")
    if _schema(sop) != _schema(domain.sop):
        raise Refused("It changes the answer fields. Keep each one's name, type and labels.")
    if dropped := sorted(_required(domain.sop) - _required(sop)):
        raise Refused(f"It no longer requires `{dropped[0]}`. Keep every tool.")
    if tasks.mentioned_in(sop.text):
        raise Refused("It names a task, or quotes one. Write rules that hold for every task.")
    return sop


def _schema(sop: Sop) -> dict[str, object]:
    return {name: (o.kind, set(map(canonical, o.labels))) for name, o in sop.answer_fields.items()}


def _required(sop: Sop) -> set[str]:
    return {tool for step in sop.steps for tool in step.required_tools}
