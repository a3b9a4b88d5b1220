"""Every table, by the name that `--table` takes. A new one is a new file in `tables/`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from sopeval.analysis import tables
from sopeval.analysis.options import Options
from sopeval.analysis.table import Table
from sopeval.analysis.trials import Record, Trials

Build = Callable[[Trials, Options], Table]
Derive = Callable[[Record], object]


@dataclass(frozen=True)
class TableKind:
    name: str
    build: Build
    applies: Callable[[Trials], bool]
    derive: Mapping[str, Derive]
    main: bool
    order: int


def has_sop_trials(trials: Trials) -> bool:
    return not trials.frame.empty


def table(
    name: str,
    *,
    applies: Callable[[Trials], bool] = has_sop_trials,
    derive: Mapping[str, Derive] | None = None,
    main: bool = False,
    order: int = 100,
) -> Callable[[Build], TableKind]:
    """Make a function a table.

    `applies` says whether a report includes it unasked; asked for by name, it is built regardless.
    `derive` adds columns to `Trials.frame`, each computed from a trial's record as that is read.
    A `main` table is in the default report, and `order` is its place in any.
    """
    return lambda build: TableKind(name, build, applies, derive or {}, main, order)


@cache
def table_kinds() -> Mapping[str, TableKind]:
    modules = [
        importlib.import_module(f"{tables.__name__}.{found.name}")
        for found in pkgutil.iter_modules(tables.__path__)
    ]
    kinds = [value for module in modules for value in vars(module).values() if isinstance(value, TableKind)]
    return {kind.name: kind for kind in sorted(kinds, key=lambda kind: (kind.order, kind.name))}
