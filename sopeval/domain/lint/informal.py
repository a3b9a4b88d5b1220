"""Rules for an SOP in plain prose, which has no markup to check."""

import re
from collections.abc import Iterator, Sequence

from sopeval.core.files import MEGABYTE, read_text
from sopeval.core.tabular import TableRow
from sopeval.core.values import normalize_name, to_text
from sopeval.domain import sop_bench
from sopeval.domain.lint.finding import Finding, Source, Subject, instead, quoted
from sopeval.domain.lint.wording import unstated_thresholds
from sopeval.domain.loader import CONFIG_FILE
from sopeval.domain.model import Domain

_IDENTIFIER = re.compile(r"(?<![\w<@./-])[A-Za-z][a-z0-9]*(?:(?:_|[A-Z])[a-z0-9]+)+(?![\w>@-])")
_ROWS_FOR_WORDS = 1000


def check(subject: Subject, domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    yield from _names(subject, domain, rows)
    yield from unstated_thresholds(subject)
    if not (domain.folder / CONFIG_FILE).is_file():
        yield from _inputs(domain)
    offered = [name for name in domain.tools if name not in domain.config.distractors]
    if unnamed := [name for name in offered if not re.search(rf"\b{re.escape(name)}\b", subject.text)]:
        yield subject.warning(
            1,
            "unused-tool",
            f"The SOP never names {len(unnamed)} of its {len(offered)} tools: {quoted(unnamed)}.",
            "Name each tool where it is to be called.",
        )


def _verb(name: str) -> str:
    return re.split(r"_|(?<=.)(?=[A-Z])", name)[0]


def _names(subject: Subject, domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    coded = domain.spec_file.functions if domain.spec_file else {}
    columns = list(rows[0].cells) if rows else domain.config.visible
    specs = to_text([tool.spec.wire for tool in domain.tools.values()])
    cells = (cell for row in rows[:_ROWS_FOR_WORDS] for cell in row.cells.values())
    everything = " ".join([specs, domain.tools_source, *columns, *cells])
    known = {normalize_name(word) for word in (*re.findall(r"\w+", everything), *columns)}
    verbs = {_verb(name) for name in domain.tools}
    found = {match[0]: match for match in reversed(list(_IDENTIFIER.finditer(subject.text)))}
    for name, match in found.items():
        line = subject.text.count("\n", 0, match.start()) + 1
        if name in domain.tools:
            continue
        if name in coded:
            message = f"`{name}` is in tools.py but has no spec, so the model cannot call it."
            yield subject.error(line, "unknown-tool", message, f"Add it to {sop_bench.SPECS_FILE}.")
        elif normalize_name(name) in known:
            continue
        elif _verb(name) in verbs:
            fix = instead(name, domain.tools, "Name a real tool, or delete it.")
            yield subject.warning(line, "unknown-tool", f"There is no tool named `{name}`.", fix)
        elif "_" in name and not re.search(rf"\b{name}\s*=|<{name}>", subject.text):
            fix = instead(name, columns, "Add the column, or delete the name.")
            yield subject.warning(line, "undefined-value", f"`{name}` is in no column and no tool.", fix)


def _inputs(domain: Domain) -> Iterator[Finding]:
    path = domain.folder / sop_bench.METADATA_FILE
    source, metadata = Source(path, read_text(path, 16 * MEGABYTE)), sop_bench.read_metadata(domain.folder)
    if not metadata.input_columns:
        yield source.warning(
            1,
            "input-leak",
            f"No inputs are listed, so the model is shown {quoted(domain.config.inputs)}.",
            "List `input_columns`, without any that gives the answer away.",
        )
    for name in metadata.input_columns or ():
        if name not in domain.config.inputs:
            message = f"`{name}` is listed as an input but is ground truth, so it is withheld."
            line = source.line_of("input_columns", f'"{name}"')
            yield source.warning(line, "input-leak", message, "Take it out of `input_columns`.")
