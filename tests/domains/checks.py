"""What each domain's own test file checks its official data with."""

from collections import Counter

from sopeval.core.errors import ToolError
from sopeval.domain.loader import load_domains
from sopeval.domain.tasks import Selection, load_tasks
from sopeval.domain.tools.environment import Environment
from tests.support.runs import BENCH, DATA, read_jsonl


def official(name, tools="repaired"):
    return load_tasks(load_domains([name])[0], Selection(data=DATA, tools=tools))


def generated(name, count=1000, seed=0):
    return load_tasks(load_domains([name])[0], Selection(limit=count, seed=seed))


def tool_set_sizes(task_set):
    """How many tasks expect each number of tools."""
    return Counter(len(task.expected_tools) for task in task_set.tasks)


def unwinnable(task_set):
    return sorted(task.id for task in task_set.tasks if not task.winnable)


def differing_recordings(name, tools="upstream"):
    """Replay every recorded call, and return each that we answer otherwise, with our result as `ours`.

    An error need only be an error: ours have their own wording. Keys marked volatile are not compared.
    """
    task_set = official(name, tools)
    recordings = read_jsonl(BENCH / "recordings" / f"{name}.jsonl")
    assert recordings
    differing = []
    for recorded in recordings:
        if recorded["row"] is None:
            toolbox = Environment(task_set.domain.tools, task_set.data)
        else:
            toolbox = task_set.tools_for(task_set.tasks[recorded["row"]])
        try:
            ours = toolbox.run(recorded["tool"], recorded["arguments"])
        except ToolError as error:
            ours = error
        if isinstance(ours, ToolError) or "error" in recorded:
            agrees = isinstance(ours, ToolError) and "error" in recorded
        else:
            volatile = {path.rpartition(".")[2] for path in recorded.get("volatile", [])}
            agrees = _comparable(ours, volatile) == _comparable(recorded["result"], volatile)
        if not agrees:
            differing.append(recorded | {"ours": ours})
    return differing


def _comparable(value, volatile):
    if isinstance(value, dict):
        return {
            name: None if name in volatile else _comparable(item, volatile) for name, item in value.items()
        }
    if isinstance(value, list):
        return [_comparable(item, volatile) for item in value]
    return (value, isinstance(value, bool))  # in Python, True == 1
