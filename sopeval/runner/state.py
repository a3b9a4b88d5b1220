"""Where a run stands. The live view reads it, and it is what the run returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from sopeval.errors import UsageError
from sopeval.records import Trial
from sopeval.store.spend import Spend
from sopeval.store.writer import is_grounded


@dataclass
class Lane:
    """One model's trials. Each model has its own, so that a slow one holds up no other."""

    total: int = 0
    done: int = 0
    """Trials with an outcome, under this command or an earlier one."""
    done_before: int = 0
    grounded: int | None = 0
    """None if that is unknown for any trial."""
    running: int = 0
    errors: int = 0
    first_error: str | None = None
    oddities: Counter[str] = field(default_factory=Counter)
    """How many of this command's trials had each."""
    dearest_usd: float | None = None
    stopped: str | None = None
    """Why the model could not go on."""

    @property
    def left(self) -> int:
        return self.total - self.done

    def add_outcome(self, grounded: bool | None) -> None:
        self.done += 1
        self.grounded = None if grounded is None or self.grounded is None else self.grounded + grounded

    def count(self, trial: Trial) -> None:
        if trial.status == "error":
            self.errors += 1
            self.first_error = self.first_error or trial.error
            return
        self.add_outcome(is_grounded(trial.correct, trial.pa_coverage))
        self.oddities.update(trial.oddities.keys())


@dataclass
class RunState:
    lanes: dict[str, Lane]
    spend_by_model: Mapping[str, Spend] = field(default_factory=dict)
    over_budget: bool = False

    @property
    def spend(self) -> Spend:
        """All that the folder has spent, under every command, with attempts that came to nothing."""
        return Spend.total(list(self.spend_by_model.values()))

    @property
    def left(self) -> int:
        """Trials that still have no outcome."""
        return sum(lane.left for lane in self.lanes.values())

    def raise_if_stopped(self) -> None:
        if reasons := dict.fromkeys(lane.stopped for lane in self.lanes.values() if lane.stopped):
            raise UsageError(" ".join(reasons))
