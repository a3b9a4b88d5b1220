"""A table of results, before it is given a format."""

import math
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from sopeval.values import Json

Row = dict[str, Json]
Unit = Literal["name", "count", "rate", "points", "p", "number", "usd"]


@dataclass(frozen=True)
class Column:
    name: str
    heading: str
    """Short, for formats that people read."""
    unit: Unit


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)


MODEL = Column("model", "model", "name")
DOMAIN = Column("domain", "domain", "name")
MODE = Column("mode", "mode", "name")
BASELINE = Column("baseline", "baseline", "name")


def mean(values: "pd.Series[float]") -> float | None:
    """The mean, which is undefined if there are no values or any is unknown."""
    return None if values.empty or values.isna().any() else math.fsum(values) / len(values)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
