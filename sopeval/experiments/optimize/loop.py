"""Trial, diagnose, revise, rerun.

There is no file of state. A resumed cycle makes the same decisions again from the folder's records, and
the runner skips each trial that is already there.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sopeval.analysis.compare import compare, models
from sopeval.analysis.diagnose.attempt import Attempt
from sopeval.analysis.diagnose.diagnose import diagnose
from sopeval.analysis.load import load_trials
from sopeval.analysis.tables.base import Row
from sopeval.core.errors import UsageError, notice
from sopeval.core.files import read_text
from sopeval.core.records import Message, Transcript, Trial, TrialKey
from sopeval.core.store.manifest import Manifest, digest, read_manifest
from sopeval.core.store.spend import Spend, read_spend
from sopeval.core.values import Json
from sopeval.domain.tasks import split_of
from sopeval.experiments.optimize.guards import TaskNames, checked
from sopeval.experiments.optimize.result import Outcome, Round, save_winner
from sopeval.experiments.optimize.reviser import (
    Evidence,
    Revising,
    briefing,
    check_priced,
    check_starts,
    round_id,
)
from sopeval.experiments.optimize.splice import Refused, next_version, spliced
from sopeval.models.base import (
    Model,
    ModelSettings,
)
from sopeval.runner.modes.registry import INFORMAL
from sopeval.runner.plan import Plan, SopPlan, make_plan
from sopeval.runner.progress import RunState
from sopeval.runner.settings import BatchOptions, RunSettings
from sopeval.runner.trial import default_max_turns
from sopeval.sop.model import Sop
from sopeval.sop.parser import LARGEST_SOP, parse_sop

Run = Callable[[Plan, Path, BatchOptions], RunState]

# The condition in `run.json` that is written as `test` begins. After that, no round can be added.
_CLOSED = "closed"
_TRACES = 2
_MOST_TRIED = 2
_ROUNDING = 1e-9
_COST_MARGIN = 1.25  # a revision may be longer, and so dearer, than what has run so far


class Unfinished(Exception):
    """A batch has trials left, and no decision may rest on part of one."""

    def __init__(self, state: RunState) -> None:
        self.state = state


@dataclass(frozen=True)
class Version:
    round: int
    """0 is the original."""
    text: str
    sop: Sop


@dataclass(frozen=True)
class Scoring(Plan):
    """Versions of an SOP on one split. Each is recorded as a mode, so that lifts between them are paired.

    Only the text that the model is given differs. Labels, expected tools and limits stay the original's.
    """

    plan: SopPlan
    versions: Mapping[str, Sop]
    conditions: Mapping[str, Json]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `_plans`, which would come back as the original."""
        return Scoring, (self.plan, self.versions, self.conditions)

    @property
    def models(self) -> Sequence[ModelSettings]:
        return self.plan.models

    def keys(self, model: str) -> Iterator[TrialKey]:
        return (key._replace(mode=name) for key in self.plan.keys(model) for name in self.versions)

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        return await self._plans[key.mode].run(key, models)

    def make_model(self, settings: ModelSettings) -> Model:
        return self.plan.make_model(settings)

    def manifest(self) -> Manifest:
        manifest = self.plan.manifest()
        conditions = manifest.conditions | dict(self.conditions)
        return manifest.model_copy(update={"modes": list(self.versions), "conditions": conditions})

    @cached_property
    def _plans(self) -> dict[str, SopPlan]:
        (tasks,), (mode,), settings = self.plan.task_sets, self.plan.modes.values(), self.plan.settings
        turns = settings.max_turns or default_max_turns(tasks.domain)
        settings = settings.model_copy(update={"max_turns": turns})
        return {
            name: SopPlan(settings, {name: mode}, [replace(tasks, domain=replace(tasks.domain, sop=sop))])
            for name, sop in self.versions.items()
        }


class Cycle:
    def __init__(
        self, settings: RunSettings, reviser: ModelSettings, threshold: float, folder: Path, run: Run
    ) -> None:
        (self._mode,), (self._model,) = settings.modes, settings.models
        if self._mode in INFORMAL:
            raise UsageError(
                f"--mode {self._mode} does not show the model the step SOP. Choose another mode."
            )
        self._dev = make_plan(settings.model_copy(update={"split": "dev"}))
        if len(self._dev.task_sets) != 1:
            raise UsageError("optimize revises one SOP. Name one --domain.")
        self._test = make_plan(settings.model_copy(update={"split": "test"}))
        self._settings, self._reviser, self._threshold = settings, reviser, threshold
        self._folder, self._run = folder, run
        self._domain = domain = self._dev.task_sets[0].domain
        if folder.resolve() == domain.folder.resolve():
            raise UsageError(f"--out is the folder of {domain.name}, which is left untouched. Name another.")
        assert domain.sop_file
        self._path = domain.sop_file
        self._original = Version(0, read_text(self._path, LARGEST_SOP), domain.sop)
        dev, test = self._dev.task_sets[0].tasks, self._test.task_sets[0].tasks
        # A table's tools can reach every row, drawn or not.
        ids = domain.config.id_column
        rows = {row[ids]: row for plan in (self._dev, self._test) for row in plan.task_sets[0].data.rows}
        shown, hidden = (
            [r for i, r in rows.items() if split_of(domain.name, i) == s] for s in ("dev", "test")
        )
        self._any_task = TaskNames(domain, [*shown, *hidden])
        self._held_out = TaskNames(domain, hidden, shown)
        self._is_grounded = all(task.expected_tools is not None for task in (*dev, *test))
        self._conditions: dict[str, Json] = {
            "optimized": f"{domain.name} for {self._model.label} under {self._mode}",
            "threshold": threshold,
            "repeats": settings.repeats,
            "limit": settings.limit,
            "task_ids": digest([task.id for task in (*dev, *test)]),
        }

    def optimize(self, most_rounds: int) -> Outcome:
        manifest = read_manifest(self._folder)
        closed = manifest.conditions.get(_CLOSED) if manifest else None
        if manifest is None and self._reviser.model_copy(update={"alias": self._model.alias}) != self._model:
            check_starts(self._reviser)
        for line in self._dev.describe():
            notice(f"{line}, on dev; {len(self._test.task_sets[0].tasks)} more are held out as test.")
        best = self._original
        self._score(best)
        rounds: list[Round] = []
        losers: list[tuple[int, Version | None]] = []  # since `best` won, with the step that each rewrote
        versions, stopped = [best], None
        for number in range(1, (closed["rounds"] if closed else most_rounds) + 1):
            if self._revision(number) is None and (stopped := self._revise(number, best, losers, versions)):
                break
            revision = self._revision(number) or {}
            step, text = revision["step"], revision["sop"]
            if text is None:
                rounds.append(Round(number, step, "refused", refusal=revision["refusal"]))
                losers.append((step, None))
                continue
            versions.append(candidate := Version(number, text, parse_sop(text, self._path)))
            self._score(candidate)
            dev = self._lift(self._dev_mode(best), self._dev_mode(candidate))
            won = dev["lift"] > _ROUNDING
            rounds.append(Round(number, step, "won" if won else "lost", dev["baseline_tsr"], dev["mode_tsr"]))
            best, losers = (candidate, []) if won else (best, [*losers, (step, candidate)])
        outcome = self._conclude(best, rounds, closed["stopped"] if closed else stopped)
        if closed and not outcome.stopped and most_rounds > len(rounds):
            return replace(outcome, stopped="test has been scored in this folder, so it takes no more rounds")
        return outcome

    def _conclude(self, best: Version, rounds: list[Round], stopped: str | None) -> Outcome:
        test = files = None
        if best.round:
            revised = f"{self._mode}-revised"
            versions = {self._mode: self._original.sop, revised: best.sop}
            notice(f"Scoring the original and the revision of round {best.round} on test.")
            closing = {_CLOSED: {"rounds": len(rounds), "stopped": stopped}}
            self._finish(Scoring(self._test, versions, self._conditions | closing), self._settings)
            test = self._lift(self._mode, revised)
            files = save_winner(self._folder, self._path.name, self._original.text, best.text)
        return Outcome(
            domain=self._domain.name,
            model=self._model.label,
            mode=self._mode,
            scripted=bool(load_trials([self._folder]).frame["scripted"].any()),
            metric="grounded_tsr" if self._is_grounded else "raw_tsr",
            rounds=rounds,
            stopped=stopped,
            winner=best.round or None,
            dev=self._lift(self._dev_mode(self._original), self._dev_mode(best)),
            test=test,
            sop=files[0] if files else None,
            diff=files[1] if files else None,
            cost_usd=Spend.total(read_spend(self._folder).values()).cost_usd,
        )

    def _dev_mode(self, version: Version) -> str:
        return f"{self._mode}-dev{version.round}"

    def _scoring(self, version: Version) -> Scoring:
        return Scoring(self._dev, {self._dev_mode(version): version.sop}, self._conditions)

    def _score(self, version: Version) -> None:
        notice(f"Scoring the {f'revision of round {version.round}' if version.round else 'original'} on dev.")
        self._finish(self._scoring(version), self._settings)

    def _finish(self, work: Plan, options: BatchOptions) -> None:
        state = self._run(work, self._folder, options)
        if state.left:
            raise Unfinished(state)

    def _lift(self, baseline: str, mode: str) -> Row:
        runs = next(
            each
            for each in models(load_trials([self._folder]), self._threshold)
            if each.name == self._model.label
        )
        return compare([runs.contrast(baseline, mode).pairs("grounded" if self._is_grounded else "raw")])

    def _revision(self, number: int) -> Mapping[str, Json] | None:
        rows = load_trials([self._folder]).experiments
        found = rows[(rows["task_id"] == round_id(number)) & (rows["status"] != "error")]
        return next(iter(found["measures"]), None)

    def _revise(
        self, number: int, best: Version, losers: list[tuple[int, Version | None]], versions: list[Version]
    ) -> str | None:
        """Have the reviser write this round's revision, or say why there is to be none."""
        if not self._can_afford():
            return "--max-cost leaves too little for another round and the test"
        if (request := self._request(best, losers)) is None:
            return "no failure is left on dev that a step's text could mend"
        step, messages = request

        def accept(reply: str) -> str:
            text = spliced(best.text, best.sop, reply, step)
            text = text if best.round else next_version(text)
            sop = checked(text, self._original.text, self._domain, self._path, self._any_task)
            if sop.text.split() in (version.sop.text.split() for version in versions):
                raise Refused("That is the text as it was, or as it was tried before. Change it.")
            return text

        notice(f"Round {number}: asking {self._reviser.name} to rewrite step {step}.")
        work = Revising(
            self._reviser, self._domain.name, number, step, messages, accept, self._scoring(best).manifest()
        )
        self._finish(work, BatchOptions(max_cost=self._settings.max_cost))
        if self._settings.max_cost:
            check_priced(self._reviser, read_spend(self._folder)[self._reviser.label])
        return None

    def _request(
        self, best: Version, losers: list[tuple[int, Version | None]]
    ) -> tuple[int, list[Message]] | None:
        trials = load_trials([self._folder])
        rows = trials.frame[trials.frame["mode"] == self._dev_mode(best)]
        # The records' faithful paths are the original's, so it is the original that they are read against.
        (diagnosis,) = diagnose(
            trials, rows, {self._domain.name: self._original.sop}, self._threshold, _TRACES
        )
        tries = Counter(step for step, _ in losers)
        causes = {
            loss.step: own
            for loss in diagnosis.steps
            if loss.step and (own := [cause for cause in loss.causes if cause.fault != "tools"])
        }
        if not causes:
            return None
        # A step that has resisted revision gives way to the next.
        number = max(causes, key=lambda n: sum(cause.points for cause in causes[n]) / (1 + tries[n]))
        examples = [example for cause in causes[number] for example in cause.examples]
        shown = [(example.task_id, example.repeat) for example in examples[:_TRACES]]
        traces = [
            Attempt(r, self._folder) for _, r in trials.records(rows) if (r["task_id"], r["repeat"]) in shown
        ]
        tried = [lost.sop.steps[step - 1].text for step, lost in losers if lost and step == number]
        evidence = Evidence(causes[number], traces, tried[-_MOST_TRIED:])
        return number, briefing(self._domain, best.sop, best.sop.steps[number - 1], evidence, self._held_out)

    def _can_afford(self) -> bool:
        """A winner that cannot be scored is worth nothing, so the cost of `test` is set aside."""
        if (limit := self._settings.max_cost) is None:
            return True
        trials = load_trials([self._folder])
        dev, test = (
            len(plan.task_sets[0].tasks) * self._settings.repeats for plan in (self._dev, self._test)
        )
        trial, revision = (
            float(r["cost_usd"].fillna(0).mean()) if len(r) else 0 for r in (trials.frame, trials.experiments)
        )
        spent = Spend.total(read_spend(self._folder).values()).known_usd
        return spent + _COST_MARGIN * (revision + trial * (dev + 2 * test)) <= limit
