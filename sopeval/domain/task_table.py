"""Read a domain's task table."""

import re
from pathlib import Path

from sopeval.domain.model import ROW_NUMBER, Domain
from sopeval.errors import UsageError, unknown
from sopeval.files.table import TableRow, read_table
from sopeval.values import key, structure


def read_tasks(domain: Domain, path: Path, keep_duplicate_ids: bool = False) -> list[TableRow]:
    """Every row, with its columns under the names that the domain uses."""
    config = domain.config
    optional = [*config.generated_only, ROW_NUMBER, config.expected_tools_column]
    required = [name for name in (*config.visible, *domain.sop.answer_fields) if name not in optional]
    if "expected_tools_column" in config.model_fields_set:
        required.append(config.expected_tools_column)
    table = read_table(path, required, optional)
    if not table:
        raise UsageError(f"{path} has no tasks. Add a row under the header.")
    # One column may be named in several spellings, and the table has it under just one of them.
    spellings = {key(name): name for name in table[0].cells}
    aliases = [(name, spellings[key(name)]) for name in required if spellings[key(name)] != name]
    lines: dict[str, int] = {}
    for position, row in enumerate(table, 1):
        row.cells.update((name, row.cells[column]) for name, column in aliases)
        if config.id_column == ROW_NUMBER:
            row.cells.setdefault(ROW_NUMBER, str(position))
        task_id = row.cells[config.id_column]
        if not task_id:
            raise UsageError(f"{path}, line {row.line}: {config.id_column} is empty. Give every task an id.")
        if lines.setdefault(task_id, row.line) != row.line and not keep_duplicate_ids:
            raise UsageError(
                f"{path}, line {row.line}: the id {task_id!r} is on line {lines[task_id]} too. "
                "Give each task its own id."
            )
        for name in listed_tools(row.cells.get(config.expected_tools_column, "")) or ():
            if name not in domain.tools:
                raise UsageError(f"{path}, line {row.line}: {unknown('expected tool', name, domain.tools)}")
    return table


def listed_tools(cell: str) -> list[str] | None:
    """The tools in a cell. A blank says nothing; `none` and `[]` say that no tool is needed."""
    if not cell:
        return None
    if isinstance(items := structure(cell), list):
        return list(dict.fromkeys(map(str, items)))
    return [] if cell.casefold() == "none" else list(dict.fromkeys(re.findall(r"[^\s|,;]+", cell)))
