"""The search for the most keys that a model sums in one turn: double until it fails, then bisect."""

from collections.abc import Sequence
from dataclasses import dataclass

from sopeval.experiments.measures import Sample, SingleTurn, counted, grouped

PASS_MARK = 0.8


@dataclass(frozen=True)
class Probe:
    keys: int
    samples: list[Sample[SingleTurn]]

    @property
    def scored(self) -> list[Sample[SingleTurn]]:
        return [sample for sample in counted(self.samples) if not sample.censored]

    @property
    def right(self) -> int:
        return sum(sample.measures.answer == sample.measures.total for sample in self.scored)

    @property
    def passed(self) -> bool:
        return bool(self.scored) and self.right >= PASS_MARK * len(self.scored) - 1e-9


def probes_of(samples: Sequence[Sample[SingleTurn]]) -> list[Probe]:
    """One model's probes, shortest first."""
    return [Probe(keys, group) for (keys,), group in grouped(samples, lambda s: (s.measures.keys,)).items()]


def bracket(probes: Sequence[Probe]) -> tuple[int, Probe | None]:
    """The most keys passed below the first probe that was not, and that probe."""
    passed = 0
    for probe in probes:
        if probe.passed:
            passed = probe.keys
        elif counted(probe.samples):
            return passed, probe
    return passed, None


def next_probe(passed: int, failed: int | None, most_keys: int) -> int | None:
    """The number of keys to try next, or None when the search is over."""
    keys = min(max(1, 2 * passed), most_keys) if failed is None else (passed + failed) // 2
    return keys if keys > passed else None
