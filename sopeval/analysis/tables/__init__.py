"""Every table, by the name that `--table` takes."""

from collections.abc import Callable

import pandas as pd

from sopeval.analysis.outcomes import Options
from sopeval.analysis.table import Table
from sopeval.analysis.tables.cost import cost
from sopeval.analysis.tables.lift import lift, thresholds
from sopeval.analysis.tables.rates import cells, summary

TABLES: dict[str, Callable[[pd.DataFrame, Options], Table]] = {
    "summary": summary,
    "cells": cells,
    "lift": lift,
    "thresholds": thresholds,
    "cost": cost,
}
