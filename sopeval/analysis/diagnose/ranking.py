"""Rank an SOP's steps by the points that their failed trials lose."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from sopeval.analysis.diagnose.first_deviation import Attribution, Fault
from sopeval.core.records import TrialKey
from sopeval.sop.model import Sop

Failure = tuple[TrialKey, Attribution]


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
class Tally:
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

    def _example(self, key: TrialKey, blame: Attribution) -> Example:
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


def ranked(failures: list[Failure], sop: Sop | None, tally: Tally) -> list[StepLoss]:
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
