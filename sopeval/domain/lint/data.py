"""Rules on a domain's task table and its input columns."""

import re
from collections.abc import Iterator, Sequence

from sopeval.core.tabular import TableRow
from sopeval.core.values import Json, normalize_name, values_equal
from sopeval.domain import sop_bench
from sopeval.domain.lint.finding import Finding, Source, instead, labels_of, quoted
from sopeval.domain.model import Domain
from sopeval.sop.executor import typed


def _by_value(rows: Sequence[TableRow], column: str) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = {}
    for row in rows:
        lines.setdefault(row.cells[column], []).append(row.line)
    return lines


def _table(domain: Domain) -> Source:
    return Source(domain.task_file or domain.folder, "")


def unknown_answers(domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    fields = domain.sop.answer_fields
    if unanswered := [row.line for row in rows if fields and not any(row.cells[name] for name in fields)]:
        message = f"{len(unanswered)} of {len(rows)} rows have no answer, and would be run as tasks."
        fix = "Delete a row of totals or notes. Fill in the others, with `null` if that is the answer."
        yield _table(domain).error(unanswered[0], "unknown-label", message, fix)
    for name, output in fields.items():
        labels = labels_of(output)
        for value, lines in _by_value(rows, name).items():
            share = f"{len(lines)} of {len(rows)} tasks"
            if value and labels and not any(values_equal(value, label) for label in labels):
                message = f"`{name}` is `{value}` in {share}, an answer that the SOP does not offer."
                fix = instead(value, labels, f"Use one of {quoted(labels)}, or add it to the SOP.")
                yield _table(domain).error(lines[0], "unknown-label", message, fix)
            elif not value and lines != unanswered and not any(values_equal(label, None) for label in labels):
                message = f"`{name}` is blank in {share}, so only an answer of null is right there."
                fix = "Fill it in, or drop the row."
                yield _table(domain).warning(lines[0], "unknown-label", message, fix)


def unknown_facts(domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    """Report looked-up cells that are not among their output's labels. No Next line would match them."""
    columns = {normalize_name(name): name for name in rows[0].cells} if rows else {}
    for output in (output for step in domain.sop.steps for output in step.outputs):
        column = columns.get(normalize_name((output.name, *output.result_path)[-1]))
        if column is None or output.is_answer or output.tool not in domain.config.lookups:
            continue
        labels = labels_of(output)
        for value, lines in _by_value(rows, column).items():
            if value and labels and not any(values_equal(value, label) for label in labels):
                share = f"{len(lines)} of {len(rows)} tasks"
                message = f"`{output.name}` is `{value}` in {share}, which is not one of its labels."
                fix = instead(value, labels, f"Use one of {quoted(labels)}, or add it to the SOP.")
                yield _table(domain).warning(lines[0], "unknown-label", message, fix)


def refused_values(domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    """Report cells that break the schema of an argument named after their column, grouping like faults."""
    columns = {normalize_name(name): name for name in rows[0].cells} if rows else {}
    faults: dict[tuple[str, tuple[int, ...]], list[tuple[str, str]]] = {}
    for tool in domain.tools.values():
        required = tool.spec.required
        for argument, schema in tool.spec.arguments.items():
            if (column := columns.get(normalize_name(argument))) is None:
                continue
            values = _by_value(rows, column)
            blank = values.pop("", [])
            refused = _refusals(schema, list(values))
            lines = tuple(sorted(line for value in refused for line in values[value]))
            if refused:
                faults.setdefault((column, lines), []).append((tool.spec.name, next(iter(refused.values()))))
            if blank and argument in required and column in domain.config.inputs and not domain.config.blank:
                faults.setdefault((column, tuple(blank)), []).append((tool.spec.name, "blank, but required"))
    for (column, lines), refusals in faults.items():
        yield _table(domain).warning(
            lines[0],
            "argument-conflict",
            f"In {len(lines)} of {len(rows)} tasks, `{column}` breaks the schema of "
            f"{quoted(name for name, _ in refusals)}: {refusals[0][1]}.",
            "Mend the schema or the data.",
        )


def _refusals(schema: Json, cells: list[str]) -> dict[str, str]:
    from jsonschema import Draft202012Validator, SchemaError

    # A reference could name a URL, and lint fetches nothing.
    if "$ref" in str(schema) or "$dynamicRef" in str(schema):
        return {}
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError:
        return {}
    validator, refused = Draft202012Validator(schema), {}
    for cell in cells:
        value = typed(cell, schema)
        if isinstance(value, str) and schema.get("type") == "array":
            value = [typed(item, schema.get("items", {})) for item in re.split(r"\s*,\s*", cell)]
        if error := next(validator.iter_errors(value), None):
            refused[cell] = error.message[:200]
    return refused


def leaked_inputs(domain: Domain) -> Iterator[Finding]:
    """Report SOP-Bench metadata that lists no inputs, or lists ground truth as one."""
    path = domain.folder / sop_bench.METADATA_FILE
    source, metadata = Source.read(path), sop_bench.read_metadata(domain.folder)
    if not metadata.input_columns:
        message = f"No inputs are listed, so the model is shown {quoted(domain.config.inputs)}."
        fix = "List `input_columns`, without any that gives the answer away."
        yield source.warning(1, "input-leak", message, fix)
    for name in metadata.input_columns or ():
        if name not in domain.config.inputs:
            message = f"`{name}` is listed as an input but is ground truth, so it is withheld."
            line = source.line_of("input_columns", f'"{name}"')
            yield source.warning(line, "input-leak", message, "Take it out of `input_columns`.")
