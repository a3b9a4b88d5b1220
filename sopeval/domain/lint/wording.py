"""Rules on the prose of an SOP, with steps or informal."""

import re
from collections.abc import Iterator, Sequence

from sopeval.core.tabular import TableRow
from sopeval.core.values import normalize_name, to_text, values_equal
from sopeval.domain import sop_bench
from sopeval.domain.lint.finding import Finding, Source, Subject, instead, quoted
from sopeval.domain.model import Domain
from sopeval.sop.model import Step

# What `init --from` has a model write where the source gives no figure.
PLACEHOLDER = re.compile(r"\[UNSTATED:?\s*([^\]]*)\]", re.IGNORECASE)

_KEYWORD = re.compile(r"\b(?:MUST|SHALL|SHOULD|MAY|REQUIRED|RECOMMENDED|OPTIONAL)\b")
_WEAK_KEYWORD = re.compile(r"\b[Yy]ou (must|shall|should)\b")
_VAGUE = re.compile(
    r"\b(?:(?:as|if|when|where) (?:appropriate|necessary|needed|possible|applicable|warranted)"
    r"|appropriate(?:ly)?|reasonabl[ey]|adequate(?:ly)?|timely|promptly|try to|and so on|etc"
    r"|(?:at your|use your|your best) (?:discretion|judge?ment)|as you see fit|generally|usually|normally)\b",
    re.IGNORECASE,
)
_NEEDS_A_FIGURE = re.compile(
    r"\b(?:thresholds?|cut-?offs?|tolerances?|acceptable|excessive(?:ly)?|significant(?:ly)?"
    r"|substantial(?:ly)?|unusually|abnormally|sufficiently"
    r"|too (?:high|low|many|few|large|small|long|short|old|much|often|late)"
    r"|(?:high|low|large|small|long|old|recent) enough"
    r"|(?:exceeds?|above|below|over|under|within) (?:the|a|its|their) (?:\w+ ){0,2}"
    r"(?:limits?|maximum|minimum|range)"
    r"|(?<!the )(?:higher|lower|high|low) (?:\w+ )?(?:scores?|values?|amounts?|rates?))\b",
    re.IGNORECASE,
)
_FIGURE = re.compile(
    r"(?<![\w-])[0-9]|\b(?:zero|two|three|four|five|six|seven|eight|nine|ten|half|twice)\b", re.IGNORECASE
)
_NUMBERING = re.compile(r"^[\s#*-]*(?:[0-9]+[.)]?)(?:[0-9]+\.?)*\s+")
_SHORTEST_RULE = 6  # words; a heading has fewer
_LONGEST_QUOTE = 160
_CONTEXT_LINES = 20
_NAME = re.compile(r"`([A-Za-z_][\w-]*)`|(?<![\w`<@./-])([A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+)(?![\w`>@-])")
_IDENTIFIER = re.compile(r"(?<![\w<@./-])[A-Za-z][a-z0-9]*(?:(?:_|[A-Z])[a-z0-9]+)+(?![\w>@-])")
_ROWS_FOR_WORDS = 1000


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+(?=[A-Z])", text)


def identifiers(text: str) -> list[str]:
    """Return the words that are in backticks or snake case."""
    return [ticked or bare for ticked, bare in _NAME.findall(text)]


def check(subject: Subject) -> Iterator[Finding]:
    for line, text in enumerate(subject.text.split("\n"), 1):
        for gap in PLACEHOLDER.findall(text):
            message = f"A figure is still to be filled in: {gap.strip() or 'see the line'}."
            fix = "Put the figure in place of the brackets."
            yield subject.error(line, "unstated-threshold", message, fix)
    for step in subject.sop.steps:
        yield from _requirements(subject, step)
    yield from _unused_labels(subject)


def _requirements(subject: Subject, step: Step) -> Iterator[Finding]:
    binds_by_markup = subject.sop.language > 1 and (step.tools or step.outputs or step.branches)
    if not binds_by_markup and not _KEYWORD.search(step.body):
        message = f"Step {step.number} has no MUST, SHOULD or MAY, so nothing in it is binding."
        fix = "Add a line under **Constraints:** that starts `You MUST`."
        yield subject.warning(step.line, "missing-requirement", message, fix)
    nearby = [other.text for other in step.prose]
    for item in step.prose:
        text = re.sub(r"`[^`]*`", lambda code: "0" if _FIGURE.search(code[0]) else "x", item.text)
        if weak := _WEAK_KEYWORD.search(text):
            message = f"`{weak[1]}` in lower case is not a requirement word."
            yield subject.warning(item.number, "missing-requirement", message, f"Write {weak[1].upper()}.")
        if vague := _VAGUE.search(text):
            message = f"`{vague[0]}` leaves the model to guess."
            yield subject.warning(item.number, "vague-wording", message, "State the condition or the action.")
        if not PLACEHOLDER.search(text) and not item.text.endswith(":"):
            yield from _unstated(subject, item.number, text, nearby)


def unstated_thresholds(source: Source) -> Iterator[Finding]:
    """Report the lines of an informal SOP that call for a figure and give none."""
    lines = [_NUMBERING.sub("", text).strip() for text in source.text.split("\n")]
    for line, text in enumerate(lines, 1):
        # A line that ends in a colon has its figures in the list below.
        if len(text.split()) >= _SHORTEST_RULE and not text.endswith(":"):
            yield from _unstated(source, line, text, lines[max(0, line - _CONTEXT_LINES) : line])


def _unstated(source: Source, line: int, text: str, nearby: list[str]) -> Iterator[Finding]:
    """Report a word such as `threshold` that has no figure on its line or on a nearby line with that word."""
    if _FIGURE.search(text):
        return
    for sentence in sentences(text):
        if word := _NEEDS_A_FIGURE.search(sentence):
            stem = word[0].casefold().removesuffix("s")
            if any(stem in other.casefold() and _FIGURE.search(other) for other in nearby):
                continue
            start = max(0, word.end() - _LONGEST_QUOTE)
            quote = sentence[start : start + _LONGEST_QUOTE]
            message = f'`{word[0]}` comes with no figure: "{quote}"'
            yield source.warning(line, "unstated-threshold", message, "Give the number.")
            return


def _unused_labels(subject: Subject) -> Iterator[Finding]:
    steps = subject.sop.steps
    outputs = [output for step in steps for output in step.outputs]
    said = [item.text for step in steps for item in step.prose] + [output.description for output in outputs]
    said += [value for step in steps for branch in step.branches for _, value in branch.finish_with]
    text = f"_{normalize_name(' . '.join([subject.sop.preamble, *said]))}_"
    from_tools = {normalize_name(output.name) for output in outputs if output.tool}
    for name, answer in subject.sop.answer_fields.items():
        if normalize_name(name) in from_tools:
            continue  # the tool gives the labels
        for label in answer.labels:
            # `Account Closure` is not given by a rule that gives only `Permanent Account Closure`.
            rest, own = text, normalize_name(label)
            for other in map(normalize_name, answer.labels):
                if other != own and f"_{own}_" in f"_{other}_":
                    rest = rest.replace(other, "")
            if f"_{own}_" not in rest and not values_equal(label, None):
                message = f"No rule gives `{label}` as the `{name}`."
                fix = "Say when it applies, or take it out of the list."
                yield subject.warning(answer.line, "unused-label", message, fix)


def check_informal(subject: Subject, domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
    """Yield the findings on an SOP in plain prose, which has no markup to check."""
    yield from _unknown_names(subject, domain, rows)
    yield from unstated_thresholds(subject)
    offered = [name for name in domain.tools if name not in domain.config.distractors]
    if unnamed := [name for name in offered if not re.search(rf"\b{re.escape(name)}\b", subject.text)]:
        message = f"The SOP never names {len(unnamed)} of its {len(offered)} tools: {quoted(unnamed)}."
        yield subject.warning(1, "unused-tool", message, "Name each tool where it is to be called.")


def _verb(name: str) -> str:
    return re.split(r"_|(?<=.)(?=[A-Z])", name)[0]


def _unknown_names(subject: Subject, domain: Domain, rows: Sequence[TableRow]) -> Iterator[Finding]:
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
