"""Records with known outcomes, and tables made from them."""

import pytest

from sopeval.analysis.load import load_trials
from sopeval.analysis.report.build import build_table
from sopeval.analysis.trials import Options
from tests.support.runs import trial, write_trials

# Tasks that succeed under both modes, only mcp, only prompt, and neither.
WORKED_EXAMPLE = {"A": (20, 12, 3, 5), "B": (70, 4, 8, 18), "C": (27, 0, 0, 3)}


def paired(counts, modes=("prompt", "mcp"), **more):
    kinds = [(True, True), (False, True), (True, False), (False, False)]
    outcomes = [kind for kind, count in zip(kinds, counts, strict=True) for _ in range(count)]
    return [
        trial(task, mode, correct, **more)
        for task, both in enumerate(outcomes)
        for mode, correct in zip(modes, both, strict=True)
    ]


def worked_example(**more):
    return [r for domain, counts in WORKED_EXAMPLE.items() for r in paired(counts, domain=domain, **more)]


def rows(records, name, **options):
    return build_table(load_trials(write_trials(records)), name, Options(**options)).rows


def assert_has(row, **expected):
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
