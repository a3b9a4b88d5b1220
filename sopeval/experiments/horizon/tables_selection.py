"""Selection among repeats: majority vote against confidence, as accuracy for the tokens spent."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from sopeval.analysis.outcomes import known
from sopeval.analysis.stats import Floats, lift_interval
from sopeval.analysis.tables.base import MODE, MODEL, Column, Row, Table, rate_cells, with_interval
from sopeval.analysis.tables.registry import table
from sopeval.analysis.trials import Options, Record, Trials
from sopeval.core.values import canonical
from sopeval.experiments.horizon.repeats import Choice, Repeats

MAJORITY = "majority vote"
_MOST_REPEATS = 64
_SIZES = (1, 2, 3, 4, 5, 8, 16, 32)


def _ballot(record: Record) -> int | None:
    """A number that equal answers share within this process: -1 for no answer, None if it is not recorded."""
    if record.get("answer") is None:
        return None if record["correct"] or record.get("status", "ok") == "ok" else -1
    return hash(canonical(record["answer"])) % 2**52  # exact as a float


def _turns(record: Record) -> Floats | None:
    """The tokens and confidence of each model turn."""
    if not record.get("scored_turns"):
        return None
    try:
        return np.array([(turn["tokens"], turn["logprob"]) for turn in record["scored_turns"]], dtype=float)
    except (KeyError, TypeError, ValueError):  # another harness's field of the same name
        return None


@table(
    "selection",
    applies=lambda trials: bool(((trials.frame["repeat"] > 0) & (trials.frame["ballot"] >= 0)).any()),
    derive={"ballot": _ballot, "scored_turns": _turns},
    order=250,
)
def selection(trials: Trials, options: Options) -> Table:
    rows: list[Row] = []
    notes = ["Accuracy is the raw TSR of the chosen answer. Tokens are a task's, abandoned trials included."]
    frame = trials.frame[trials.frame["status"] != "error"]
    unscored = []
    for (model, mode), group in frame.groupby(["model", "mode"]):
        if (repeats := _repeats(group)) is not None:
            rows += ({"model": model, "mode": mode} | row for row in _rows(repeats))
            unscored += [str(model)] if not repeats.turn_confidence.size else []
    if unscored:
        notes.append(
            f"Confidence is unavailable for {', '.join(dict.fromkeys(unscored))}: the trials have no "
            "log-probabilities. They need `run --logprobs`, and an endpoint that gives them."
        )
    if not rows:
        notes = [
            "Selection needs each task's answer in several trials: run with --repeats and --temperature."
        ]
    columns = [
        MODEL,
        MODE,
        Column("method", "method", "name"),
        Column("repeats", "repeats", "name"),
        Column("tasks", "tasks", "count"),
        *with_interval("accuracy", "accuracy", "rate"),
        Column("tokens", "tokens", "number"),
        *with_interval("gain", "gain over majority", "points"),
    ]
    return Table("Selection among repeats", columns, rows, notes)


def _repeats(group: pd.DataFrame) -> Repeats | None:
    """The tasks that have the usual number of repeats, so that every row is about the same ones."""
    tasks = group.groupby(["domain", "task_id"])
    counts = tasks["repeat"].transform("size")
    usual = Counter(size for size in tasks.size() if size > 1)
    if not usual or group["ballot"].isna().any():
        return None
    size = min(_MOST_REPEATS, min(usual, key=lambda size: (-usual[size], size)))
    kept = group[(counts >= size) & (tasks.cumcount() < size)]
    logged = {trial: turns for trial, turns in enumerate(kept["scored_turns"]) if turns is not None}
    shape = (len(kept), max(map(len, logged.values()), default=0))
    tokens, confidence = np.zeros(shape), np.full(shape, np.nan)
    for trial, turns in logged.items():
        tokens[trial, : len(turns)], confidence[trial, : len(turns)] = turns.T
    return Repeats(
        kept["ballot"].to_numpy(dtype=np.int64).reshape(-1, size),
        kept["correct"].to_numpy(dtype=bool).reshape(-1, size),
        (kept["input_tokens"] + kept["output_tokens"]).to_numpy(dtype=float).reshape(-1, size),
        tokens.reshape(len(kept) // size, size, shape[1]),
        confidence.reshape(len(kept) // size, size, shape[1]),
    )


def _rows(repeats: Repeats) -> Iterator[Row]:
    count = repeats.answers.shape[1]
    majority = {size: repeats.majority(size) for size in (*_SIZES, count) if size <= count}
    yield from (_row(MAJORITY, size, choice, None) for size, choice in majority.items())
    if repeats.turn_confidence.size:
        for method, choose in (
            ("most confident", repeats.most_confident),
            ("early stop", repeats.early_stop),
        ):
            yield from (_row(method, size, choose(size), majority[size]) for size in majority if size > 1)


def _row(method: str, size: int, choice: Choice, majority: Choice | None) -> Row:
    tasks = len(choice.right)
    row = {"method": method, "repeats": size, "tasks": tasks, "tokens": known(float(choice.tokens.mean()))}
    row |= rate_cells("accuracy", float(choice.right.sum()), tasks)
    if majority is None:
        return row | dict.fromkeys(["gain", "gain_low", "gain_high"])
    changes = choice.right - majority.right
    low, high = lift_interval([changes])
    return row | {"gain": float(changes.mean()), "gain_low": low, "gain_high": high}
