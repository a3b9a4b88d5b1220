"""Render a report as LaTeX, to paste into a paper."""

import re
from collections.abc import Iterator

from sopeval.analysis.report.cells import UNDEFINED, interval, notes, show
from sopeval.analysis.tables.base import Column, Row, Table
from sopeval.analysis.verdict import Verdict
from sopeval.core.errors import printable

PREAMBLE = r"% Needs \usepackage{booktabs,graphicx}, and \usepackage[T1]{fontenc} under pdfLaTeX."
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


def escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: _SPECIAL[match[0]], printable(text))


def verdict_latex(verdict: Verdict) -> Iterator[str]:
    for finding in verdict.findings:
        yield rf"\paragraph{{{escaped(finding.model)}}}"
        yield from map(escaped, [finding.headline, *finding.details, *finding.warnings])
        yield ""


def table_latex(name: str, table: Table, warnings: list[str]) -> Iterator[str]:
    columns = table.shown
    for start in range(0, len(table.rows) or 1, _ROWS_ON_A_PAGE):
        yield r"\begin{table}[htbp]"
        yield r"\centering"
        yield rf"\caption{{{escaped(table.title)}{', continued' if start else ''}}}"
        if not start:
            yield rf"\label{{tab:{name}}}"
        yield r"\smallskip"
        yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{{''.join(map(_alignment, columns))}}}"
        yield r"\toprule"
        yield " & ".join(escaped(column.heading) for column in columns) + r" \\"
        yield r"\midrule"
        for row in table.rows[start : start + _ROWS_ON_A_PAGE]:
            yield " & ".join(_cell(row, column) for column in columns) + r" \\"
        yield from (r"\bottomrule", r"\end{tabular}}")
        if start + _ROWS_ON_A_PAGE >= len(table.rows) and (below := " ".join([*notes(table), *warnings])):
            yield rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {escaped(below)}}}"
        yield from (r"\end{table}", "")


def _alignment(column: Column) -> str:
    return {"name": "l", "text": "p{9cm}"}.get(column.unit, "r")


def _cell(row: Row, column: Column) -> str:
    value = show(row[column.name], column.unit)
    if column.unit in ("name", "text"):
        return escaped(value)
    if value == UNDEFINED:
        return "--"
    figure = escaped(value).replace("x", r"$\times$") if column.unit == "ratio" else escaped(value)
    bounds = interval(row, column)
    return _MINUS.sub("$-$", rf"{figure} {{\scriptsize{escaped(f' {bounds}')}}}" if bounds else figure)
