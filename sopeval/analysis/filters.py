"""Filter the trials of a report, and estimate expected tools where they are unknown."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from sopeval.core.errors import UsageError
from sopeval.core.records import coverage

# One's barcode tool contradicts its ground truth, and a fixed coverage threshold fails on the other.
OUTSIDE_PAPER_POOL = ("warehouse_package_inspection", "video_annotation")
_ESTIMATED_FROM = "prompt"

Tools = tuple[str, ...]


def only_winnable(frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    if frame["winnable"].isna().all():
        raise UsageError("--winnable: no trial says whether its task is winnable. Leave out that flag.")
    kept = frame[frame["winnable"].eq(True)]
    warnings.append(
        f"Only tasks that a faithful executor gets right: {len(kept):,} of {len(frame):,} trials."
    )
    return kept


def paper_pool(frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    kept = frame[~frame["domain"].isin(OUTSIDE_PAPER_POOL)]
    warnings.append(
        f"The paper's pool of 12 domains leaves out {' and '.join(OUTSIDE_PAPER_POOL)}. "
        f"Domains in this report: {kept['domain'].nunique()}."
    )
    return kept


def with_estimated_tools(frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Expect the tools that most of a task's correct `prompt` trials called, or else its domain's."""
    teachers = frame[(frame["mode"] == _ESTIMATED_FROM) & frame["correct"] & (frame["status"] != "error")]
    if not frame["scripted"].all():
        teachers = teachers[~teachers["scripted"]]
    if teachers.empty:
        raise UsageError(
            f"--expected-tools majority needs correct trials under {_ESTIMATED_FROM}, and there are none. "
            "Leave out that flag."
        )
    paths = teachers["path"].to_numpy()
    by_task = {
        task: _most(paths[rows]) for task, rows in teachers.groupby(["domain", "task_id"]).indices.items()
    }
    by_domain = {domain: _most(paths[rows]) for domain, rows in teachers.groupby("domain").indices.items()}
    tasks = list(zip(frame["domain"], frame["task_id"], strict=True))
    expected = [by_task.get(task, by_domain.get(task[0])) for task in tasks]
    warnings.append(
        f"Expected tools are estimated: those that most of a task's correct {_ESTIMATED_FROM} trials called. "
        f"That favours {_ESTIMATED_FROM}."
    )
    if borrowed := len({task for task in tasks if task not in by_task and task[0] in by_domain}):
        warnings.append(f"Tasks with no such trial take their domain's estimate: {borrowed:,}.")
    column = pd.Series(expected, index=frame.index, dtype=object)
    covered = [coverage(tools, path) for tools, path in zip(expected, frame["path"], strict=True)]
    return frame.assign(
        expected_tools=column,
        branch=frame["branch"].where(frame["branch"].notna(), column),
        coverage=pd.Series(covered, index=frame.index, dtype=float),
    )


def _most(paths: Iterable[Tools]) -> Tools:
    used = [set(path) for path in paths]
    counts = Counter(name for names in used for name in names)
    return tuple(sorted(name for name, count in counts.items() if 2 * count > len(used)))
