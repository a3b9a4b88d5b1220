"""What a release promises, in a form that can be stored: its API, its flags, and what `reference` is sent."""

import argparse
import dataclasses
import hashlib
import inspect
import json
from pathlib import Path

import sopeval
from sopeval.cli.main import make_parser
from tests.support.runs import read_jsonl

MODES = [
    "prompt",
    "mcp",
    "plain",
    "plain-tools",
    "prompt-meta",
    "chunked",
    "mcp-lookahead",
    "mcp-verified",
    "mcp-scoped",
    "planner",
]
# A later release may add fields, so a digest covers those of format 1. Times and offsets differ in each run.
RECORD = """model domain task_id mode repeat status expected answer correct expected_tools pa_coverage usage
cost_usd error scripted verified split winnable turns reminded longest_reply_tokens max_tokens oddities"""
CALL = "name arguments ok error turn step fault result_hash"
STEP = "step instruction tool_calls step_output refusals"
HASHES = "sop_hash tools_hash tasks_hash"


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def api():
    """The parameters of each public function, class and method, and None for any other member."""
    found = {}
    for name in sopeval.__all__:
        value = getattr(sopeval, name)
        is_builtin = inspect.isclass(value) and issubclass(value, Exception | dict)
        found[name] = parameters(value) if callable(value) and not is_builtin else None
        if inspect.isclass(value) and not is_builtin:
            fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member in (m for m in [*dir(value), *fields] if not m.startswith("_")):
                function = getattr(value, member, None)
                found[f"{name}.{member}"] = parameters(function) if inspect.isfunction(function) else None
    return found


def flags():
    (commands,) = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return {
        f"{command} {flag}": {
            "action": type(action).__name__,
            "nargs": action.nargs,
            "required": action.required,
            "default": repr(action.default),
            "choices": action.choices and [str(choice) for choice in action.choices],
        }
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def reference_digests(domain):
    """Run `reference` on a built-in domain in the current directory, and digest each mode's trials."""
    Path("data", domain).mkdir(parents=True)
    Path("data", domain, "sop.txt").write_text("Use the tools, then decide.\n")
    shared = {"models": "reference", "domains": domain, "tasks": "generated", "data": "data", "quiet": True}
    sopeval.run(f"{domain}/sound", modes=MODES, limit=4, **shared)
    sopeval.run(f"{domain}/faulty", modes=MODES, limit=1, faults={"timeout": 0.3}, **shared)
    entry = json.loads(Path(domain, "sound", "run.json").read_text())["domains"][domain]
    digests = pick(entry, HASHES)
    for mode in MODES:
        for file, content in (
            ("transcripts", lambda line: line["conversations"]),
            ("trials", released_fields),
        ):
            lines = [
                content(line)
                for run in ("sound", "faulty")
                for line in sorted(
                    read_jsonl(f"{domain}/{run}/{file}.jsonl"), key=lambda line: line["task_id"]
                )
                if line["mode"] == mode
            ]
            digests[f"{mode} {file}"] = hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:16]
    return digests


def released_fields(record):
    def calls(owner):
        return [pick(call, CALL) for call in owner["tool_calls"]]

    return [
        pick(record, RECORD),
        calls(record),
        [pick(step, STEP) for step in record["steps"]],
        [[step["step"], calls(step), step["outputs"]] for step in record["expected_steps"]],
    ]


def pick(mapping, names):
    return {name: mapping[name] for name in names.split()}
