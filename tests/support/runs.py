"""Read and write run folders, and find SOP-Bench's data."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# SOP-Bench's data and recordings of its tools. They are not ours to ship, so tests that need them may skip.
BENCH = Path(os.environ.get("SOP_BENCH_FIXTURES", ROOT.parent / "shared" / "sop-bench"))
DATA = BENCH / "data"
needs_bench = pytest.mark.skipif(not DATA.is_dir(), reason="SOP-Bench's data is not beside the checkout")
AGENTS_PYTHON = ROOT / "build/agents/bin/python"
"""That of the example agents' environment, which `make test` creates."""


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def trials(folder="run"):
    return read_jsonl(Path(folder) / "trials.jsonl")


def write_trials(records, path="trials.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def trial(task_id, mode="prompt", correct=True, called="ab", expected="ab", **more):
    """A record as another harness would write it. Each letter is a tool."""
    names = {"model": "m", "domain": "d", "task_id": str(task_id), "mode": mode}
    return names | {"correct": correct, "expected_tools": list(expected), "tool_calls": list(called)} | more


def table(cli, source, name, *flags):
    result = cli("report", source, "--table", name, "--format", "json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


def assert_refused(result, *words):
    """Bad input ends with status 2 and a last line that names the cause, and prints no result."""
    assert (result.status, result.out) == (2, "")
    assert "Traceback" not in result.err
    message = result.err.splitlines()[-1]
    assert message.startswith("sopeval: ")
    for word in words:
        assert word in message
