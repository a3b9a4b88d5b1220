"""Render a report in each `--format`."""

import csv
import io
import json
import re
import shutil
from collections.abc import Callable, Iterator

from sopeval.analysis.report import latex
from sopeval.analysis.report.build import Report
from sopeval.analysis.report.cells import cell, notes, show
from sopeval.analysis.report.text import table_text, verdict_text, warning_text, wrap
from sopeval.analysis.tables.base import Row, Table
from sopeval.analysis.verdict import Verdict
from sopeval.core.values import Json

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|(?<=^\d)[.)](?= )")
_WIDEST_TEXT = 120


def as_text(report: Report) -> str:
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT)
    verdict = report.verdict
    blocks = [table_text(table, width) for table in report.tables.values()]
    if report.whole and verdict.findings:
        blocks.insert(0, verdict_text(verdict, width))
    elif verdict.warnings:
        blocks.append(warning_text(verdict.warnings, width))
    if report.whole and (more := report.other_tables):
        blocks.append(wrap(f"More with `sopeval report --table NAME`, or `all`: {', '.join(more)}.", width))
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def as_markdown(report: Report) -> str:
    blocks = [block for table in report.tables.values() for block in _markdown_table(table)]
    warnings = [f"**Warning:** {_escaped(warning)}" for warning in report.verdict.warnings]
    if report.whole and report.verdict.findings:
        return "\n\n".join([*_markdown_verdict(report.verdict), *warnings, *blocks]) + "\n"
    return "\n\n".join([*blocks, *warnings]) + "\n"


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", show(text, "text"))


def _markdown_verdict(verdict: Verdict) -> Iterator[str]:
    yield "## Verdict"
    for finding in verdict.findings:
        yield f"**{_escaped(finding.model)}**: {_escaped(finding.headline)}"
        items = [*map(_escaped, finding.details), *(f"**Warning:** {_escaped(w)}" for w in finding.warnings)]
        if items:
            yield "\n".join(f"- {item}" for item in items)


def _markdown_table(table: Table) -> Iterator[str]:
    columns = table.shown
    words = [column.unit in ("name", "text") for column in columns]
    lines = [[column.heading for column in columns], ["---" if word else "---:" for word in words]]
    for row in table.rows:
        cells = (cell(row, column) for column in columns)
        lines.append(
            [
                _escaped(text) if word else text.replace("$", r"\$")
                for text, word in zip(cells, words, strict=True)
            ]
        )
    yield f"## {table.title}"
    if table.rows:
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if explained := notes(table):
        yield _escaped(" ".join(explained))


def as_latex(report: Report) -> str:
    lines = [latex.PREAMBLE, *(latex.verdict_latex(report.verdict) if report.whole else ())]
    for name, table in report.tables.items():
        lines += latex.table_latex(name, table, report.verdict.warnings)
    if not report.tables:
        lines += map(latex.escaped, report.verdict.warnings)
    return "\n".join(lines).rstrip() + "\n"


def as_json(report: Report) -> str:
    """Render one table asked for by name as a list of objects, and otherwise such lists by name."""
    rows = {name: [_ordered(table, row) for row in table.rows] for name, table in report.tables.items()}
    alone = len(rows) == 1 and not report.whole
    return json.dumps(next(iter(rows.values())) if alone else rows, indent=2, allow_nan=False) + "\n"


def as_csv(report: Report) -> str:
    (table,) = report.tables.values()
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(column.name for column in table.columns)
    writer.writerows([_inert(value) for value in _ordered(table, row).values()] for row in table.rows)
    return out.getvalue()


def _ordered(table: Table, row: Row) -> Row:
    return {column.name: row[column.name] for column in table.columns}


def _inert(value: Json) -> Json:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = show(value, "name")
    return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text


def _as_html(report: Report) -> str:
    from sopeval.analysis.report.html.page import html_report  # which loads the plotting library

    return html_report(report)


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "json": as_json,
    "latex": as_latex,
    "html": _as_html,
}
