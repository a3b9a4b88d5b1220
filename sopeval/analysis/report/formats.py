"""Render a report in each `--format`."""

from __future__ import annotations

import csv
import io
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from sopeval.analysis.report.cells import UNDEFINED, WORDS, cell, interval, notes, show
from sopeval.analysis.report.text import table_text, verdict_text, warning_text, wrap
from sopeval.analysis.tables.base import Column, Row, Table
from sopeval.core.errors import printable
from sopeval.core.values import Json

if TYPE_CHECKING:  # these load pandas, which `check` does without
    from sopeval.analysis.caveats import Caveat
    from sopeval.analysis.report.build import Report
    from sopeval.analysis.trials import Options, Trials
    from sopeval.analysis.verdict import Verdict

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]|(?<=^\d)[.)](?= )")
_WIDEST_TEXT = 120
_PREAMBLE = r"% Needs \usepackage{booktabs,graphicx}, and \usepackage[T1]{fontenc} under pdfLaTeX."
# A float cannot break across pages.
_ROWS_ON_A_PAGE = 36
_SPECIAL = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-"},  # which `\\` would take, or TeX would join
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
}
_NEEDS_ESCAPE = re.compile(r"""[&%$#_{}\\~^<>|`"]|^[\[*]|-(?=-)""")
_MINUS = re.compile(r"(?<!e)-(?=\d)")


def _closing_warnings(report: Report) -> list[Caveat]:
    """Return the warnings that follow the tables."""
    verdict = report.verdict
    return verdict.lesser_warnings if report.whole and verdict.findings else verdict.warnings


def _with_evidence(warning: Caveat) -> str:
    """Return a warning for a reader who has only the file."""
    return f"{warning.text} (Table: {warning.table}.)" if warning.table else warning.text


def as_text(report: Report) -> str:
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT)
    verdict = report.verdict
    blocks = [table_text(table.readable, width) for table in report.tables.values()]
    if report.whole and verdict.findings:
        blocks.insert(0, verdict_text(verdict, width))
    if warnings := _closing_warnings(report):
        blocks.append(warning_text(warnings, width))
    if report.whole and (more := report.other_tables):
        blocks.append(wrap(f"More with `sopeval report --table NAME`, or `all`: {', '.join(more)}.", width))
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def as_markdown(report: Report) -> str:
    blocks = [block for table in report.tables.values() for block in markdown_table(table.readable)]
    warnings = [f"**Warning:** {escaped(warning.text)}" for warning in _closing_warnings(report)]
    if report.whole and report.verdict.findings:
        return "\n\n".join([*_markdown_verdict(report.verdict), *blocks, *warnings]) + "\n"
    return "\n\n".join([*blocks, *warnings]) + "\n"


def escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", show(text, "text"))


def _markdown_verdict(verdict: Verdict) -> Iterator[str]:
    yield "## Verdict"
    for finding in verdict.findings:
        yield f"**{escaped(finding.model)}**: {escaped(finding.headline)}"
        warnings = (f"**Warning:** {escaped(_with_evidence(w))}" for w in finding.warnings if w.decisive)
        if items := [*map(escaped, finding.details), *warnings]:
            yield "\n".join(f"- {item}" for item in items)
    yield from (f"**Warning:** {escaped(each.text)}" for each in verdict.warnings if each.decisive)
    yield "What the words mean:"
    yield "\n".join(f"- **{term}**: {escaped(gloss)}" for term, gloss in verdict.glossary.items())


def markdown_table(table: Table) -> Iterator[str]:
    columns = table.shown
    lines = [[column.heading for column in columns], ["---" if c.unit in WORDS else "---:" for c in columns]]
    lines += [[_markdown_cell(row, column) for column in columns] for row in table.rows]
    yield f"## {table.title}"
    if table.rows:
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if explained := notes(table):
        yield escaped(" ".join(explained))


def markdown_tables(lead: list[str], tables: list[Table], warnings: list[str]) -> str:
    """Render tables that are no report of trials, between some opening lines and the warnings."""
    blocks = [*map(escaped, lead), *(block for table in tables for block in markdown_table(table))]
    return "\n\n".join([*blocks, *(f"**Warning:** {escaped(warning)}" for warning in warnings)]) + "\n"


def _markdown_cell(row: Row, column: Column) -> str:
    return escaped(cell(row, column)) if column.unit in WORDS else cell(row, column).replace("$", r"\$")


def as_latex(report: Report) -> str:
    lines = [_PREAMBLE, *(_latex_verdict(report.verdict) if report.whole else ())]
    warnings = [warning.text for warning in report.verdict.warnings]
    for name, table in report.tables.items():
        lines += _latex_table(name, table.readable, warnings)
    if not report.tables:
        lines += map(_tex, warnings)
    return "\n".join(lines).rstrip() + "\n"


def _tex(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: _SPECIAL[match[0]], printable(text))


def _latex_verdict(verdict: Verdict) -> Iterator[str]:
    for finding in verdict.findings:
        yield rf"\paragraph{{{_tex(finding.model)}}}"
        yield from map(_tex, [finding.headline, *finding.details, *(each.text for each in finding.warnings)])
        yield ""
    yield from (_tex(f"{term}: {gloss}") for term, gloss in verdict.glossary.items())
    yield ""


def _latex_table(name: str, table: Table, warnings: list[str]) -> Iterator[str]:
    columns = table.shown
    for start in range(0, len(table.rows) or 1, _ROWS_ON_A_PAGE):
        yield r"\begin{table}[htbp]"
        yield r"\centering"
        yield rf"\caption{{{_tex(table.title)}{', continued' if start else ''}}}"
        if not start:
            yield rf"\label{{tab:{name}}}"
        yield r"\smallskip"
        yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{{''.join(map(_alignment, columns))}}}"
        yield r"\toprule"
        yield " & ".join(_tex(column.heading) for column in columns) + r" \\"
        yield r"\midrule"
        for row in table.rows[start : start + _ROWS_ON_A_PAGE]:
            yield " & ".join(_latex_cell(row, column) for column in columns) + r" \\"
        yield from (r"\bottomrule", r"\end{tabular}}")
        if start + _ROWS_ON_A_PAGE >= len(table.rows) and (below := " ".join([*notes(table), *warnings])):
            yield rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_tex(below)}}}"
        yield from (r"\end{table}", "")


def latex_tables(tables: dict[str, Table], warnings: list[str]) -> str:
    """Render tables that are no report of trials."""
    lines = (line for name, table in tables.items() for line in _latex_table(name, table, warnings))
    return "\n".join([_PREAMBLE, *lines]).rstrip() + "\n"


def _alignment(column: Column) -> str:
    return {"name": "l", "text": "p{9cm}"}.get(column.unit, "r")


def _latex_cell(row: Row, column: Column) -> str:
    value = show(row[column.name], column.unit)
    if column.unit in WORDS:
        return _tex(value)
    if value == UNDEFINED:
        return "--"
    figure = _tex(value).replace("x", r"$\times$") if column.unit == "ratio" else _tex(value)
    bounds = interval(row, column)
    return _MINUS.sub("$-$", rf"{figure} {{\scriptsize{_tex(f' {bounds}')}}}" if bounds else figure)


def as_json(report: Report) -> str:
    """Render one table asked for by name as a list of objects, and otherwise such lists by name."""
    rows = {name: [_ordered(table, row) for row in table.rows] for name, table in report.tables.items()}
    alone = len(rows) == 1 and not report.whole
    return json.dumps(next(iter(rows.values())) if alone else rows, indent=2, allow_nan=False) + "\n"


def as_csv(report: Report) -> str:
    return csv_table(*report.tables.values())


def csv_table(table: Table) -> str:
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


def as_html(trials: Trials, names: Sequence[str], options: Options) -> str:
    """Return the page of the report that `build_report` makes of these arguments."""
    from sopeval.analysis.report.build import build_report
    from sopeval.analysis.report.html.pack import packing

    with packing(trials, options.threshold) as packed:  # first, as it takes longest
        from sopeval.analysis.report.html.page import html_report  # which loads the plotting library

        return html_report(build_report(trials, names, options).readable, packed)


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "json": as_json,
    "latex": as_latex,
}
