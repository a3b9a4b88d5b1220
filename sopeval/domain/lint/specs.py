"""Rules on a toolspecs.json against the code behind it, and on a domain's distractors and rules.py."""

import ast
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path

from sopeval.core.files import MEGABYTE, read_text
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, normalize_name
from sopeval.domain.lint.finding import Finding, Source, instead
from sopeval.domain.loader import CONFIG_FILE
from sopeval.domain.model import Domain, SpecFile
from sopeval.domain.sop_bench import DISPATCHER


def check(domain: Domain) -> Iterator[Finding]:
    for name in domain.config.distractors:
        if name not in domain.tools:
            config = _source(domain.folder / CONFIG_FILE)
            fix = instead(name, domain.tools, "Take it out of `distractors`.")
            line = config.line_of("distractors", name)
            yield config.error(line, "unknown-tool", f"There is no tool named `{name}`.", fix)
    yield from _idle_rules(domain)
    if domain.spec_file is not None:
        yield from _against_code(domain, domain.spec_file)


def _idle_rules(domain: Domain) -> Iterator[Finding]:
    """A rule is found by its name, so a misspelt one would be passed over without a word."""
    outputs = {normalize_name(output.name) for step in domain.sop.steps for output in step.outputs}
    for kind, names, known, before in (
        ("output", domain.rules.outputs, outputs, "def "),
        ("tool", domain.rules.tool_calls, set(domain.tools), 'calls("'),
    ):
        for name in names.keys() - known if domain.sop.steps else ():
            rules = _source(domain.folder / "rules.py")
            message = f"No {kind} is named `{name}`, so this rule is never used."
            fix = instead(name, known, "Rename the rule, or delete it.")
            yield rules.warning(rules.line_of(before + name), "unused-rule", message, fix)


def _source(path: Path) -> Source:
    return Source(path, read_text(path, 16 * MEGABYTE))


def _against_code(domain: Domain, spec_file: SpecFile) -> Iterator[Finding]:
    specs, functions = _source(spec_file.path), spec_file.functions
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
            yield specs.error(
                specs.line_of(f'"{spec.name}"'),
                "unknown-tool",
                f"`{spec.name}` has a spec but no code, so every call to it fails.",
                instead(spec.name, functions, f"Write it in {code.path.name}, or delete the spec."),
            )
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
    """An error where every call must fail, and a warning where some that the spec allows do."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    offered, required = spec.arguments, spec.required
    for name in dict.fromkeys([*offered, *named]):
        needed = name in named and named[name].default is inspect.Parameter.empty
        line = specs.line_of(f'"{spec.name}"', *([f'"{name}"'] if name in offered else []))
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
