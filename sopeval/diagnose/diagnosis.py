"""Give each failed trial one step and one fault, and rank an SOP's steps by the points that they lose."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from sopeval.analysis.outcomes import scored
from sopeval.analysis.trials import Trials
from sopeval.diagnose.attempt import Attempt, in_words
from sopeval.diagnose.cases import make_case
from sopeval.diagnose.departure import Blame, Fault, departure
from sopeval.diagnose.locate import locate
from sopeval.records import TrialKey
from sopeval.sop.model import Sop
from sopeval.sop.parser import parse_sop
from sopeval.store.reader import TRIALS_FILE
from sopeval.values import canonical


@dataclass(frozen=True)
class Example:
    model: str
    task_id: str
    mode: str
    repeat: int
    detail: str
    command: str


@dataclass(frozen=True)
class Cause:
    fault: Fault
    cause: str
    trials: int
    points: float
    evidence: list[str]
    examples: list[Example]


@dataclass(frozen=True)
class StepLoss:
    step: int | None
    title: str | None
    fault: Fault
    """The one that loses the most here."""
    points: float
    """A share of all the domain's scored trials."""
    trials: int
    tasks: int
    causes: list[Cause]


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


Failure = tuple[TrialKey, Blame]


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
    inquests = {str(domain): _Inquest(sops.get(domain)) for domain in rows["domain"].unique()}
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
                steps=_ranked(failures, inquest.sop, _Tally(len(own), examples, source)),
            )
        )
    return found


@dataclass
class _Inquest:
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
        if not is_doomed and (blame := departure(self.sop, attempt)):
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

    def _explained(self, lost: list[Attempt], won: list[Attempt]) -> Iterator[Blame]:
        if not lost:
            return
        winnable = lost[0].winnable
        fault: Fault = "model" if winnable else "unclear"
        if (sop := self.sop) is None:
            cause = {True: "wrong_decision", False: "wrong_rule", None: "unknown"}[winnable]
            yield from (Blame(max(a.faithful, default=None), fault, cause, _wrong_answer(a)) for a in lost)
            return
        cases = [make_case(sop, attempt) for attempt in lost]
        located = locate(sop, cases, [make_case(sop, each) for each in won], systematic=winnable is False)
        for attempt, case, found in zip(lost, cases, located, strict=True):
            step, is_tool = found.suspect
            if winnable is not False:
                yield Blame(step, fault, "wrong_decision", _wrong_answer(attempt), found.evidence)
                continue
            detail = f"the SOP leads to {in_words(case.answer)}, and the label is {in_words(attempt.label)}"
            if is_tool:
                yield Blame(step, "tools", "wrong_result", detail, found.evidence)
            else:
                yield Blame(step, "sop", "wrong_rule", detail, found.evidence)


def _fuller(kept: Attempt | None, new: Attempt) -> Attempt:
    """The trial whose transcript shows more of the task's tool results."""

    def shown(attempt: Attempt) -> int:
        return len({call["name"] for call in attempt.calls if call.get("ok") is not False})

    return kept if kept and shown(kept) >= shown(new) else new


def _wrong_answer(attempt: Attempt) -> str:
    if not attempt.label:
        return "its answer was wrong"
    return f"it answered {in_words(attempt.answer)}, and the label is {in_words(attempt.label)}"


@dataclass(frozen=True)
class _Tally:
    trials: int
    examples: int
    source: Path

    def cause(self, failures: list[Failure]) -> Cause:
        by_task: dict[str, list[Failure]] = defaultdict(list)
        for failure in failures:
            by_task[failure[0].task_id].append(failure)
        # One trial of each task, before a second of any.
        varied = [failure for batch in zip_longest(*by_task.values()) for failure in batch if failure]
        return Cause(
            fault=failures[0][1].fault,
            cause=failures[0][1].cause,
            trials=len(failures),
            points=len(failures) / self.trials,
            evidence=list(dict.fromkeys(blame.evidence for _, blame in failures if blame.evidence)),
            examples=[self._example(*failure) for failure in varied[: self.examples]],
        )

    def _example(self, key: TrialKey, blame: Blame) -> Example:
        words = [
            "sopeval",
            "show",
            f"./{self.source}" if str(self.source).startswith("-") else str(self.source),
        ]
        for flag, value in zip(
            ("--model", "--domain", "--task", "--mode", "--repeat"), map(str, key), strict=True
        ):
            words += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
        return Example(key.model, key.task_id, key.mode, key.repeat, blame.detail, shlex.join(words))


def _ranked(failures: list[Failure], sop: Sop | None, tally: _Tally) -> list[StepLoss]:
    groups: dict[int | None, dict[tuple[Fault, str], list[Failure]]] = defaultdict(lambda: defaultdict(list))
    for key, blame in failures:
        groups[blame.step][blame.fault, blame.cause].append((key, blame))
    titles = {step.number: step.title for step in (sop.steps if sop else ())}
    steps = []
    for step, by_cause in groups.items():
        causes = sorted(map(tally.cause, by_cause.values()), key=lambda each: (-each.trials, each.cause))
        keys = [key for group in by_cause.values() for key, _ in group]
        steps.append(
            StepLoss(
                step=step,
                title=titles.get(step or 0),
                fault=max(
                    (c.fault for c in causes), key=lambda f: sum(c.trials for c in causes if c.fault == f)
                ),
                points=len(keys) / tally.trials,
                trials=len(keys),
                tasks=len({key.task_id for key in keys}),
                causes=causes,
            )
        )
    return sorted(steps, key=lambda loss: (-loss.trials, loss.step or 0))
