"""Rules on the tools that the steps name, and the arguments that they give them."""

from collections.abc import Iterator

from sopeval.core.records import HARNESS_TOOLS
from sopeval.core.values import Json, normalize_name, number, values_equal
from sopeval.domain.lint.finding import Finding, Subject, instead, quoted
from sopeval.domain.lint.prose import Mention, mentions
from sopeval.domain.model import Domain
from sopeval.sop.model import Output, Step

_ACCEPTS = {
    "number": {"number", "integer", "string"},
    "yes/no": {"boolean", "string"},
    "list": {"array", "string"},
}


def check(subject: Subject) -> Iterator[Finding]:
    for step in subject.sop.steps:
        yield from _names(subject, step)
    if domain := subject.domain:
        yield from _unused(subject, domain)
        for step in subject.sop.steps:
            yield from _types(subject, domain, step)
            yield from _results(subject, domain, step)
            for mention in mentions(step):
                yield from _arguments(subject, domain, step, mention)


def _names(subject: Subject, step: Step) -> Iterator[Finding]:
    listed = {use.name for use in step.tools}
    sources = [(output.tool, output.line) for output in step.outputs if output.tool]
    ordered = [
        (mention.tool, mention.line) for mention in mentions(step) if mention.tool not in HARNESS_TOOLS
    ]
    for name, line in (*((use.name, use.line) for use in step.tools), *sources, *ordered):
        if subject.domain and name not in subject.domain.tools:
            known = list(subject.domain.tools)
            fix = instead(
                name, known, f"Use one of {quoted(known)}, or add it." if known else "Add the tool."
            )
            yield subject.error(line, "unknown-tool", f"There is no tool named `{name}`.", fix)
        elif name not in listed:
            # With no Tools line anywhere, expected tools are unknown and not wrong.
            report = subject.error if (name, line) in sources else subject.warning
            message = (
                f"Step {step.number} uses `{name}` but does not list it, so no trial is expected to call it."
            )
            yield report(line, "unlisted-tool", message, f"Add `{name}` to the step's **Tools:** line.")


def _unused(subject: Subject, domain: Domain) -> Iterator[Finding]:
    steps = subject.sop.steps
    used = {use.name for step in steps for use in step.tools}
    used |= {mention.tool for step in steps for mention in mentions(step)}
    for name in domain.tools.keys() - used - set(domain.config.distractors):
        yield subject.warning(
            steps[0].line,
            "unused-tool",
            f"No step uses `{name}`.",
            "List it in a step's **Tools:** line, or under `distractors` in domain.toml.",
        )


def _schemas(domain: Domain, tool: str) -> dict[str, Json]:
    return domain.tools[tool].spec.arguments if tool in domain.tools else {}


def _arguments(subject: Subject, domain: Domain, step: Step, mention: Mention) -> Iterator[Finding]:
    if mention.tool not in domain.tools:
        return
    schemas = _schemas(domain, mention.tool)
    takes = set(map(normalize_name, schemas))
    known = subject.inputs | {
        normalize_name(o.name) for one in subject.sop.steps[: step.number] for o in one.outputs
    }
    named = {normalize_name(name) for name in (*mention.arguments, *mention.passed)}
    # A value may go by another name than the argument that it fills, unless no argument is left for it.
    has_room = bool(takes - known - named)
    for name in (*mention.arguments, *mention.passed):
        if normalize_name(name) not in takes and (name in mention.arguments or not has_room):
            report = subject.error if name in mention.arguments else subject.warning
            fix = instead(name, schemas, f"Pass only {quoted(schemas)}." if schemas else "Pass it nothing.")
            yield report(
                mention.line, "argument-conflict", f"`{mention.tool}` has no argument `{name}`.", fix
            )


def _types(subject: Subject, domain: Domain, step: Step) -> Iterator[Finding]:
    """An earlier output against the argument of the same name."""
    earlier = {normalize_name(o.name): o for one in subject.sop.steps[: step.number - 1] for o in one.outputs}
    # A Next line may have sent the other labels elsewhere.
    tested = {
        normalize_name(c.name)
        for one in subject.sop.steps[: step.number - 1]
        for b in one.branches
        for c in b.conditions
    }
    for use in step.tools:
        for argument, schema in _schemas(domain, use.name).items():
            output = earlier.get(normalize_name(argument))
            if output and (conflict := _conflict(output, schema, normalize_name(argument) not in tested)):
                yield subject.warning(
                    output.line,
                    "argument-conflict",
                    f"`{output.name}` {conflict}, as `{use.name}` declares it in step {step.number}.",
                    "Change the output's type, or the tool's schema.",
                )


def _conflict(output: Output, schema: Json, any_label: bool) -> str | None:
    kind = schema.get("type")
    if not isinstance(kind, str):
        return None
    labels = [label for label in output.labels if any_label and not values_equal(label, None)]
    if output.kind in _ACCEPTS and kind not in _ACCEPTS[output.kind]:
        return f"is {output.kind}, and not {kind}"
    for label in labels:
        if "enum" in schema and not any(values_equal(label, allowed) for allowed in schema["enum"]):
            return f"may be `{label}`, which is not among its values"
        if kind in ("number", "integer") and number(label) is None:
            return f"may be `{label}`, which is not a number"
    return None


def _results(subject: Subject, domain: Domain, step: Step) -> Iterator[Finding]:
    """Only a lookup's results are known without calling it."""
    for output in step.outputs:
        lookup = domain.config.lookups.get(output.tool or "")
        wanted = output.result_path[0] if output.result_path else output.name
        if lookup and normalize_name(wanted) not in map(normalize_name, lookup.returns):
            fix = instead(wanted, lookup.returns, "Add that column to its `returns` in domain.toml.")
            yield subject.error(
                output.line, "undefined-value", f"`{output.tool}` returns no `{wanted}`.", fix
            )
