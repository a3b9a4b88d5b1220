"""Rules on tools: how the steps use them, and whether their specs, code and rules agree."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import inf

from pydantic import PydanticUserError, TypeAdapter

from sopeval.core.records import HARNESS_TOOLS
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name, number, values_equal
from sopeval.domain.lint.finding import Finding, Source, Subject, instead, quoted
from sopeval.domain.lint.wording import identifiers, sentences
from sopeval.domain.loader import CONFIG_FILE
from sopeval.domain.model import Domain, SpecFile
from sopeval.domain.sop_bench import DISPATCHER
from sopeval.domain.tools.arguments import flat_schema
from sopeval.sop.model import Output, Step

_ACCEPTS = {
    "number": {"number", "integer", "string"},
    "yes/no": {"boolean", "string"},
    "list": {"array", "string"},
    "set": {"array", "string"},
}
_CALL = re.compile(
    r"(?:\b(?:call|invoke)s? (?:the )?(?:tool )?|(?P<chained>\bthen |, and (?=`[\w-]+` with )))"
    r"`(?P<tool>[A-Za-z_][\w-]*)(?:\((?P<listed>[^`]*)\))?`",
    re.IGNORECASE,
)
_NEGATIVE = re.compile(r"\b(?:not|never|no)\b", re.IGNORECASE)
_CLAUSE_END = re.compile(
    r"[;:]|\b(?:then|because|even|if|unless|to get|to find|and (?:set|report|record|use))\b"
)


@dataclass(frozen=True)
class Mention:
    """An instruction to call a tool."""

    tool: str
    line: int
    arguments: list[str]
    """Names that can only be meant as arguments: in brackets after the tool, or before `=`."""
    passed: list[str]
    """Names after `with`, which may be arguments or the values to give them."""


def mentions(step: Step) -> Iterator[Mention]:
    """Yield each instruction to call a tool in the step's prose."""
    for item in step.prose:
        for sentence in sentences(item.text):
            calls = list(_CALL.finditer(sentence))
            while calls and calls[0]["chained"]:  # "then `x`" is a call only after another
                del calls[0]
            for call, following in zip(calls, [*calls[1:], None], strict=False):
                if _NEGATIVE.search(sentence[: calls[0].start()].rpartition(",")[2]):
                    continue
                rest = sentence[call.end() : following.start() if following else None]
                clause = _CLAUSE_END.split(rest)[0] if re.match(r",? with ", rest) else ""
                listed = re.findall(r"(?:^|,)\s*([A-Za-z_]\w*)\s*(?=[=,]|$)", call["listed"] or "")
                assigned = re.findall(r"([A-Za-z_]\w*)`? ?=(?!=)", clause)
                # A value in backticks that follows a name, as in: with status `on_hold`.
                clause = re.sub(r"(?:(?<=\w)(?<!with)(?<!and)(?<!the)|=) ?`[^`]*`", "", clause)
                yield Mention(call["tool"], item.number, [*listed, *assigned], identifiers(clause))


def check(subject: Subject) -> Iterator[Finding]:
    for step in subject.sop.steps:
        yield from _names(subject, step)
        yield from _failure_tests(subject, step)
    if domain := subject.domain:
        yield from _unused(subject, domain)
        yield from _types(subject, domain)
        for step in subject.sop.steps:
            yield from _results(subject, domain, step)
            for mention in mentions(step):
                yield from _arguments(subject, domain, step, mention)


def _names(subject: Subject, step: Step) -> Iterator[Finding]:
    listed = {name for use in step.tools for name in use.names}
    sources = [(output.tool, output.line) for output in step.outputs if output.tool]
    ordered = [
        (mention.tool, mention.line) for mention in mentions(step) if mention.tool not in HARNESS_TOOLS
    ]
    for name, line in (*((name, use.line) for use in step.tools for name in use.names), *sources, *ordered):
        if subject.domain and name not in subject.domain.tools:
            yield unknown_tool(subject, subject.domain.tools, name, line)
        elif name not in listed:
            # With no Tools line anywhere, expected tools are unknown and not wrong.
            report = subject.error if (name, line) in sources else subject.warning
            message = (
                f"Step {step.number} uses `{name}` but does not list it, so no trial is expected to call it."
            )
            yield report(line, "unlisted-tool", message, f"Add `{name}` to the step's **Tools:** line.")


def unknown_tool(subject: Subject, tools: Iterable[str], name: str, line: int) -> Finding:
    known = list(tools)
    fix = instead(name, known, f"Use one of {quoted(known)}, or add it." if known else "Add the tool.")
    return subject.error(line, "unknown-tool", f"There is no tool named `{name}`.", fix)


def _failure_tests(subject: Subject, step: Step) -> Iterator[Finding]:
    for branch in step.branches:
        for name in (test.name for test in branch.tests if test.tests_failure):
            if subject.domain and name not in subject.domain.tools:
                yield unknown_tool(subject, subject.domain.tools, name, branch.line)
            elif name not in subject.listed_tools:
                message = f"This line tests whether `{name}` failed, but no step lists that tool."
                fix = instead(name, step.named_tools, f"Add `{name}` to the step's **Tools:** line.")
                yield subject.error(branch.line, "unlisted-tool", message, fix)


def result_fields(domain: Domain, tool: str) -> list[str] | None:
    """Return every name in a tool's result, if its lookup or its return annotation says what they are."""
    if lookup := domain.config.lookups.get(tool):
        return lookup.returns
    if tool not in domain.tools or not isinstance(domain.tools[tool].returns, type):  # as a union is not
        return None
    try:
        return _schema_fields(flat_schema(TypeAdapter(domain.tools[tool].returns).json_schema())) or None
    except (PydanticUserError, KeyError):  # a type with no schema, or an object whose names are not stated
        return None


def _schema_fields(schema: Json) -> list[str]:
    if schema.get("type", "object") != "object":
        return []
    if schema.get("additionalProperties"):
        raise KeyError
    return [each for name, inner in schema["properties"].items() for each in (name, *_schema_fields(inner))]


def _unused(subject: Subject, domain: Domain) -> Iterator[Finding]:
    steps = subject.sop.steps
    if not steps:
        return  # Rules need not speak of every tool
    used = {name for step in steps for use in step.tools for name in use.names}
    used |= {name for rule in subject.sop.rules for name in (rule.tool, *rule.others, *rule.tools_read)}
    used |= {mention.tool for step in steps for mention in mentions(step)}
    for name in domain.tools.keys() - used - set(domain.config.distractors):
        fix = "List it in a step's **Tools:** line, or under `distractors` in domain.toml."
        yield subject.warning(steps[0].line, "unused-tool", f"No step uses `{name}`.", fix)


def _arguments(subject: Subject, domain: Domain, step: Step, mention: Mention) -> Iterator[Finding]:
    if mention.tool not in domain.tools:
        return
    schemas = domain.tools[mention.tool].spec.arguments
    takes = set(map(normalize_name, schemas))
    named = {normalize_name(name) for name in (*mention.arguments, *mention.passed)}
    # A value may go by another name than the argument that it fills, unless no argument is left for it.
    has_room = any(
        subject.first_yield.get(name, inf) > step.number for name in takes - named - subject.inputs
    )
    for name in (*mention.arguments, *mention.passed):
        if normalize_name(name) not in takes and (name in mention.arguments or not has_room):
            report = subject.error if name in mention.arguments else subject.warning
            fix = instead(name, schemas, f"Pass only {quoted(schemas)}." if schemas else "Pass it nothing.")
            yield report(
                mention.line, "argument-conflict", f"`{mention.tool}` has no argument `{name}`.", fix
            )


def _types(subject: Subject, domain: Domain) -> Iterator[Finding]:
    """Report an output whose type conflicts with a later tool's argument of the same name."""
    earlier: dict[str, Output] = {}
    tested: set[str] = set()  # a Next line may have sent some of their labels elsewhere
    for step in subject.sop.steps:
        for use in (use for use in step.tools if use.name in domain.tools):
            for argument, schema in domain.tools[use.name].spec.arguments.items():
                output = earlier.get(normalize_name(argument))
                if output and (conflict := _conflict(output, schema, normalize_name(argument) not in tested)):
                    message = (
                        f"`{output.name}` {conflict}, as `{use.name}` declares it in step {step.number}."
                    )
                    fix = "Change the output's type, or the tool's schema."
                    yield subject.warning(output.line, "argument-conflict", message, fix)
        earlier.update((normalize_name(output.name), output) for output in step.outputs)
        tested.update(normalize_name(test.name) for branch in step.branches for test in branch.tests)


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
    """Report an output that its lookup does not return. Other tools' results are unknown until called."""
    for output in step.outputs:
        lookup = domain.config.lookups.get(output.tool or "")
        wanted = output.result_path[0] if output.result_path else output.name
        if lookup and normalize_name(wanted) not in map(normalize_name, lookup.returns):
            fix = instead(wanted, lookup.returns, "Add that column to its `returns` in domain.toml.")
            message = f"`{output.tool}` returns no `{wanted}`."
            yield subject.error(output.line, "undefined-value", message, fix)


def check_definitions(domain: Domain) -> Iterator[Finding]:
    """Yield the findings on distractors, rules.py and toolspecs.json, which need no step."""
    for name in domain.config.distractors:
        if name not in domain.tools:
            config = Source.read(domain.folder / CONFIG_FILE)
            fix = instead(name, domain.tools, "Take it out of `distractors`.")
            line = config.line_of("distractors", name)
            yield config.error(line, "unknown-tool", f"There is no tool named `{name}`.", fix)
    yield from _idle_rules(domain)
    if domain.spec_file is not None:
        yield from _against_code(domain, domain.spec_file)


def _idle_rules(domain: Domain) -> Iterator[Finding]:
    """Report a rule that is named after no output or tool, and so is silently ignored."""
    outputs = {normalize_name(output.name) for step in domain.sop.steps for output in step.outputs}
    if not domain.sop.steps:
        return
    for kind, names, known, before in (
        ("output", domain.rules.outputs, outputs, "def "),
        ("tool", domain.rules.tool_calls, set(domain.tools), 'calls("'),
    ):
        for name in names.keys() - known:
            rules = Source.read(domain.folder / "rules.py")
            message = f"No {kind} is named `{name}`, so this rule is never used."
            fix = instead(name, known, "Rename the rule, or delete it.")
            yield rules.warning(rules.line_of(before + name), "unused-rule", message, fix)


def _against_code(domain: Domain, spec_file: SpecFile) -> Iterator[Finding]:
    specs, functions = Source.read(spec_file.path), spec_file.functions
    code = Source(domain.folder / domain.config.tools, domain.tools_source)
    nodes = list(ast.walk(ast.parse(code.text)))
    definitions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    # A dispatcher may know a tool by a name that no method has.
    strings = (
        {node.value for node in nodes if isinstance(node, ast.Constant)} if DISPATCHER in functions else set()
    )
    for spec in spec_file.specs:
        if spec.name in functions:
            yield from _signature(specs, spec, functions[spec.name])
        elif spec.name not in strings:
            message = f"`{spec.name}` has a spec but no code, so every call to it fails."
            fix = instead(spec.name, functions, f"Write it in {code.path.name}, or delete the spec.")
            yield specs.error(specs.line_of(f'"{spec.name}"'), "unknown-tool", message, fix)
    for name, node in definitions.items():
        if name in domain.tools and name not in domain.config.distractors and _is_empty(node):
            message = f"`{name}` has an empty body, so it returns nothing."
            yield code.warning(node.lineno, "stub-tool", message, "Write it, or stop offering it.")
        elif name in functions and name in strings and name not in domain.tools:
            message = f"`{name}` has code but no spec, so the model is never offered it."
            yield code.warning(node.lineno, "unused-tool", message, f"Add it to {specs.path.name}.")


def _is_empty(function: ast.FunctionDef) -> bool:
    def does_nothing(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Return):
            return statement.value is None or ast.unparse(statement.value) == "None"
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        return is_text or isinstance(statement, ast.Pass)

    return all(map(does_nothing, function.body))


def _signature(specs: Source, spec: ToolSpec, function: Callable[..., Json]) -> Iterator[Finding]:
    """Compare a spec with its function: an error if every call must fail, a warning if some may."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    offered, required = spec.arguments, spec.required
    for name in dict.fromkeys([*offered, *named]):
        needed = name in named and named[name].default is inspect.Parameter.empty
        line = specs.line_of(f'"{spec.name}"', f'"{name}"' if name in offered else "")
        if name not in named and not takes_any:
            report = specs.error if name in required else specs.warning
            message = f"The spec of `{spec.name}` offers `{name}`, which its code does not take."
            yield report(line, "argument-conflict", message, instead(name, named, "Delete it from the spec."))
        elif needed and name not in offered:
            message = f"The code of `{spec.name}` needs `{name}`, which its spec does not offer."
            yield specs.error(line, "argument-conflict", message, "Add it to the spec.")
        elif needed and name not in required:
            message = f"The spec of `{spec.name}` makes `{name}` optional, but its code fails without it."
            yield specs.warning(line, "argument-conflict", message, "Add it to `required`.")
