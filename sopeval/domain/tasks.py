"""Turn a domain's rows, official or generated, into the tasks of a run."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import Literal

from sopeval.answers import is_correct, pick_fields
from sopeval.domain import official
from sopeval.domain.model import Domain, Task
from sopeval.domain.walk import CannotFollow, walk
from sopeval.errors import UsageError
from sopeval.files.table import read_table
from sopeval.records import Split
from sopeval.tools.dataset import Dataset, Row
from sopeval.tools.toolbox import DomainTools

DEFAULT_GENERATED = 30
MOST_GENERATED = 50_000
_DEV_PERCENT = 30


@dataclass(frozen=True)
class Selection:
    """Which tasks to take from each domain, and with which tools."""

    data: Path | None = None
    source: Literal["official", "generated"] | None = None
    """None takes official tasks where there is data, and generated ones otherwise."""
    tools: Literal["repaired", "upstream"] = "repaired"
    split: Literal["dev", "test", "all"] = "all"
    limit: int | None = None
    seed: int = 0
    winnable_only: bool = False
    keep_duplicate_ids: bool = False
    """Only for an audit: in a run, one task's records would hide the other's."""


@dataclass(frozen=True)
class TaskSet:
    domain: Domain
    source: Literal["official", "generated"]
    tasks: list[Task]
    data: Dataset
    informal_sop: Path | None
    """The procedure as it was first written, `sop.txt`, where there is one."""

    def tools_for(self, task: Task) -> DomainTools:
        return DomainTools(self.domain.tools, self.data.for_task(task.row))


def load_tasks(domain: Domain, selection: Selection) -> TaskSet:
    data = None if selection.source == "generated" else official.data_folder(selection.data)
    if data is None and selection.source == "official":
        raise UsageError("--tasks official needs SOP-Bench's data. Pass --data DIR or set SOPEVAL_DATA.")

    def in_split(row: Row) -> bool:
        return selection.split in ("all", split_of(domain.name, row[domain.config.id_column]))

    if data is None:
        limit: int | None = selection.limit or DEFAULT_GENERATED
        rows = drawn = list(islice(filter(in_split, _generated_rows(domain, selection)), limit))
    else:
        limit = selection.limit
        path = official.domain_folder(data, domain.name) / official.TASK_FILE
        rows = _official_rows(domain, path, selection.keep_duplicate_ids)
        drawn = list(filter(in_split, rows))
        if limit is not None:  # by hash, so that a larger limit keeps the tasks of a smaller one
            drawn.sort(key=lambda row: _digest(selection.seed, domain.name, row[domain.config.id_column]))
    # SOP-Bench's defects belong to its own data: generated tasks never have them.
    upstream = data is not None and selection.tools == "upstream"
    dataset = Dataset([_visible_to_tools(domain, row) for row in rows], upstream)
    tasks = (make_task(domain, row, dataset) for row in drawn)
    chosen = list(islice((t for t in tasks if t.winnable or not selection.winnable_only), limit))
    if not chosen:
        raise UsageError(f"{domain.name} has no task in this selection. Try --split all.")
    informal_sop = official.informal_sop(domain.folder, selection.data)
    return TaskSet(domain, "generated" if data is None else "official", chosen, dataset, informal_sop)


def split_of(domain: str, task_id: str) -> Split:
    """A task's split depends on nothing but its domain and id, so no seed or filter can move it."""
    return "dev" if _digest("split", domain, task_id) % 100 < _DEV_PERCENT else "test"


def make_task(domain: Domain, row: Row, dataset: Dataset) -> Task:
    config = domain.config
    task_id = row[config.id_column]
    inputs = {name: row[name] or config.blank for name in config.inputs}
    facts = _visible_to_tools(domain, row)
    expected = {field: row[field] or None for field in domain.sop.answer_fields}
    try:
        faithful = walk(domain.sop, domain.rules, inputs, DomainTools(domain.tools, dataset.for_task(facts)))
    except CannotFollow as error:
        raise UsageError(
            f"{domain.name}, task {task_id}: {error}. Mend the task, the SOP or rules.py."
        ) from None
    return Task(
        id=task_id,
        split=split_of(domain.name, task_id),
        inputs=inputs,
        row=facts,
        expected=expected,
        expected_tools=list(dict.fromkeys(call.name for step in faithful.steps for call in step.tool_calls)),
        expected_steps=faithful.steps,
        winnable=is_correct(pick_fields(faithful.answer, list(expected)), expected),
    )


def _visible_to_tools(domain: Domain, row: Row) -> dict[str, str]:
    config = domain.config
    return {name: row[name] for name in (config.id_column, *config.inputs, *config.facts) if name in row}


def _official_rows(domain: Domain, path: Path, keep_duplicate_ids: bool) -> list[Row]:
    config = domain.config
    required = [config.id_column, *config.inputs, *config.facts, *domain.sop.answer_fields]
    table = read_table(path, [name for name in required if name not in config.generated_only])
    lines: dict[str, int] = {}
    for row in table:
        task_id = row.cells[config.id_column]
        if not task_id:
            raise UsageError(f"{path}, line {row.line}: {config.id_column} is empty. Give every task an id.")
        if lines.setdefault(task_id, row.line) != row.line and not keep_duplicate_ids:
            raise UsageError(f"{path}, line {row.line}: the id {task_id!r} is on line {lines[task_id]} too.")
    return [row.cells for row in table]


def _generated_rows(domain: Domain, selection: Selection) -> Iterator[Row]:
    if domain.generator is None:
        raise UsageError(f"{domain.name} has no generator.py, so it cannot make tasks. Pass --data DIR.")
    if (selection.limit or 0) > MOST_GENERATED:
        raise UsageError(f"--limit is over {MOST_GENERATED:,}, the most tasks that a domain generates.")
    seen: set[str] = set()
    for generated in domain.generator(Random(f"{domain.name}/{selection.seed}")):
        row = _as_cells(generated)
        if row[domain.config.id_column] not in seen:
            seen.add(row[domain.config.id_column])
            yield row


def _as_cells(row: Mapping[str, object]) -> Row:
    return {name: "" if cell is None else str(cell) for name, cell in row.items()}


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8])
