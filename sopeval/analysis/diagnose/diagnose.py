"""Give each failed trial one step and one fault."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from sopeval.analysis.diagnose.attempt import Attempt, in_words
from sopeval.analysis.diagnose.cases import make_case
from sopeval.analysis.diagnose.first_deviation import Attribution, Fault, first_deviation
from sopeval.analysis.diagnose.locate import locate
from sopeval.analysis.diagnose.ranking import Failure, StepLoss, Tally, ranked
from sopeval.analysis.outcomes import scored
from sopeval.analysis.trials import Trials
from sopeval.core.records import TrialKey
from sopeval.core.store.reader import TRIALS_FILE
from sopeval.core.values import canonical
from sopeval.sop.model import Sop
from sopeval.sop.parser import parse_sop


@dataclass(frozen=True)
class Diagnosis:
    domain: str
    metric: str
    trials: int
    errors: int
    failed: int
    scripted: bool
    steps: list[StepLoss]
    """The costliest first."""


def recorded_sops(trials: Trials) -> dict[str, Sop]:
    return {
        name: parse_sop(entry.sop, folder)
        for folder, manifest in trials.manifests.items()
        for name, entry in manifest.domains.items()
        if entry.sop
    }


def diagnose(
    trials: Trials, rows: pd.DataFrame, sops: Mapping[str, Sop], threshold: float, examples: int
) -> list[Diagnosis]:
    """Diagnose some rows of `trials.frame`, all from one run. No other row is read."""
    counted = scored(rows, threshold)
    passed = (counted["correct"] & (counted["adherent"] != 0)).to_dict()
    path = Path(rows["source"].iloc[0])
    inquests = {str(domain): DomainDiagnosis(sops.get(domain)) for domain in rows["domain"].unique()}
    for label, record in trials.records(counted):
        inquests[record["domain"]].add(Attempt(record, path.parent), passed[label])
    source = path.parent if path.name == TRIALS_FILE else path
    found = []
    for domain, inquest in inquests.items():
        own = counted[counted["domain"] == domain]
        failures = sorted(inquest.failures(), key=lambda failure: failure[0])
        found.append(
            Diagnosis(
                domain=domain,
                metric="grounded_tsr" if own["adherent"].notna().all() else "raw_tsr",
                trials=len(own),
                errors=int((rows["domain"] == domain).sum()) - len(own),
                failed=len(failures),
                scripted=bool(own["scripted"].any()),
                steps=ranked(failures, inquest.sop, Tally(len(own), examples, source)),
            )
        )
    return found


@dataclass
class DomainDiagnosis:
    """One domain's trials. Of those that can only be explained together, one for each task is kept."""

    sop: Sop | None
    _seen: list[Failure] = field(default_factory=list)
    _winnable: dict[str, Attempt] = field(default_factory=dict)
    _passed: dict[str, Attempt] = field(default_factory=dict)
    _unseen: dict[object, tuple[Attempt, list[TrialKey]]] = field(default_factory=dict)

    def add(self, attempt: Attempt, passed: bool) -> None:
        task = attempt.key.task_id
        if attempt.winnable:
            self._winnable[task] = _fuller(self._winnable.get(task), attempt)
        if passed:
            if attempt.winnable is not False:
                self._passed.setdefault(task, attempt)
            return
        # A task that the SOP itself loses is not the model's to win, whatever the model did.
        is_doomed = attempt.winnable is False and not attempt.record["correct"]
        if not is_doomed and (blame := first_deviation(self.sop, attempt)):
            self._seen.append((attempt.key, blame))
            return
        alike = task if is_doomed else (task, canonical(attempt.answer))
        kept, keys = self._unseen.get(alike, (None, []))
        keys.append(attempt.key)
        self._unseen[alike] = _fuller(kept, attempt), keys

    def failures(self) -> Iterator[Failure]:
        yield from self._seen
        for winnable, won in ((False, self._winnable), (True, self._passed), (None, self._passed)):
            lost = sorted(
                (e for e in self._unseen.values() if e[0].winnable is winnable), key=lambda e: e[1][0]
            )
            blames = self._explained([attempt for attempt, _ in lost], [won[task] for task in sorted(won)])
            yield from ((key, blame) for (_, keys), blame in zip(lost, blames, strict=True) for key in keys)

    def _explained(self, lost: list[Attempt], won: list[Attempt]) -> Iterator[Attribution]:
        if not lost:
            return
        winnable = lost[0].winnable
        fault: Fault = "model" if winnable else "unclear"
        if (sop := self.sop) is None:
            cause = {True: "wrong_decision", False: "wrong_rule", None: "unknown"}[winnable]
            yield from (
                Attribution(max(a.faithful, default=None), fault, cause, _wrong_answer(a)) for a in lost
            )
            return
        cases = [make_case(sop, attempt) for attempt in lost]
        located = locate(sop, cases, [make_case(sop, each) for each in won], systematic=winnable is False)
        for attempt, case, found in zip(lost, cases, located, strict=True):
            step, is_tool = found.suspect
            if winnable is not False:
                yield Attribution(step, fault, "wrong_decision", _wrong_answer(attempt), found.evidence)
                continue
            detail = f"the SOP leads to {in_words(case.answer)}, and the label is {in_words(attempt.label)}"
            if is_tool:
                yield Attribution(step, "tools", "wrong_result", detail, found.evidence)
            else:
                yield Attribution(step, "sop", "wrong_rule", detail, found.evidence)


def _fuller(kept: Attempt | None, new: Attempt) -> Attempt:
    """The trial whose transcript shows more of the task's tool results."""

    def shown(attempt: Attempt) -> int:
        return len({call["name"] for call in attempt.calls if call.get("ok") is not False})

    return kept if kept and shown(kept) >= shown(new) else new


def _wrong_answer(attempt: Attempt) -> str:
    if not attempt.label:
        return "its answer was wrong"
    return f"it answered {in_words(attempt.answer)}, and the label is {in_words(attempt.label)}"
