"""Rules on what the sentences say, and leave unsaid."""

import re
from collections.abc import Iterator

from sopeval.core.values import normalize_name, values_equal
from sopeval.domain.lint.finding import Finding, Source, Subject
from sopeval.domain.lint.prose import sentences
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
_LINES_IN_MIND = 20


def check(subject: Subject) -> Iterator[Finding]:
    for line, text in enumerate(subject.text.split("\n"), 1):
        for gap in PLACEHOLDER.findall(text):
            message = f"A figure is still to be filled in: {gap.strip() or 'see the line'}."
            yield subject.error(
                line, "unstated-threshold", message, "Put the figure in place of the brackets."
            )
    for step in subject.sop.steps:
        yield from _requirements(subject, step)
    yield from _unused_labels(subject)


def _requirements(subject: Subject, step: Step) -> Iterator[Finding]:
    if not _KEYWORD.search(step.body):
        yield subject.warning(
            step.line,
            "missing-requirement",
            f"Step {step.number} has no MUST, SHOULD or MAY, so nothing in it is binding.",
            "Add a line under **Constraints:** that starts `You MUST`.",
        )
    for item in step.prose:
        text = re.sub(r"`[^`]*`", lambda code: "0" if _FIGURE.search(code[0]) else "x", item.text)
        if weak := _WEAK_KEYWORD.search(text):
            message = f"`{weak[1]}` in lower case is not a requirement word."
            yield subject.warning(item.number, "missing-requirement", message, f"Write {weak[1].upper()}.")
        if vague := _VAGUE.search(text):
            message = f"`{vague[0]}` leaves the model to guess."
            yield subject.warning(item.number, "vague-wording", message, "State the condition or the action.")
        if not PLACEHOLDER.search(text) and not item.text.endswith(":"):
            yield from _unstated(subject, item.number, text, [other.text for other in step.prose])


def unstated_thresholds(source: Source) -> Iterator[Finding]:
    """Lines of an informal SOP that call for a figure and give none."""
    lines = [_NUMBERING.sub("", text).strip() for text in source.text.split("\n")]
    for line, text in enumerate(lines, 1):
        # A line that ends in a colon has its figures in the list below.
        if len(text.split()) >= _SHORTEST_RULE and not text.endswith(":"):
            yield from _unstated(source, line, text, lines[max(0, line - _LINES_IN_MIND) : line])


def _unstated(source: Source, line: int, text: str, nearby: list[str]) -> Iterator[Finding]:
    """A line may speak of "the threshold" if a line nearby has put a figure to that word."""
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
    for name, answer in subject.sop.answer_fields.items():
        if any(output.tool for output in outputs if normalize_name(output.name) == normalize_name(name)):
            continue  # the tool gives the labels
        for label in answer.labels:
            # `Account Closure` is not given by a rule that gives only `Permanent Account Closure`.
            rest = text
            for longer in (
                normalize_name(other)
                for other in answer.labels
                if f"_{normalize_name(label)}_" in f"_{normalize_name(other)}_"
            ):
                rest = rest if longer == normalize_name(label) else rest.replace(longer, "")
            if f"_{normalize_name(label)}_" not in rest and not values_equal(label, None):
                yield subject.warning(
                    answer.line,
                    "unused-label",
                    f"No rule gives `{label}` as the `{name}`.",
                    "Say when it applies, or take it out of the list.",
                )
