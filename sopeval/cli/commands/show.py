"""Print one trial step by step, beside what was expected of it.

examples:
  sopeval show runs/demo --task ORD537808 --mode mcp
  sopeval show runs/demo --domain order_fulfillment    # lists the trials to choose from

+ is as expected, x is wrong, ? is neither, and > is a tool's result.
"""

import argparse
import shlex
from pathlib import Path

from sopeval.core.errors import UsageError, notice

# Each field of a trial's key, and the flag that chooses by it.
_FLAGS = {
    "model": "--model",
    "domain": "--domain",
    "task_id": "--task",
    "mode": "--mode",
    "repeat": "--repeat",
}
_MOST_LISTED = 20

Key = tuple[str, ...]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="RUN_OR_FILE", help="a run folder, an audit trail, or a file of trials")
    group = parser.add_argument_group("which trial", "Give as many as it takes to leave one.")
    group.add_argument("--task", dest="task_id", metavar="ID")
    group.add_argument("--model", metavar="M")
    group.add_argument("--domain", metavar="NAME")
    group.add_argument("--mode", metavar="MODE")
    group.add_argument("--repeat", metavar="N", help="counted from 0")
    add("--full", action="store_true", help="print prompts and instructions whole")


def execute(args: argparse.Namespace) -> int:
    from sopeval.analysis.foreign import read_records
    from sopeval.analysis.report.trace.about import conversations_of
    from sopeval.analysis.report.trace.text import print_trace
    from sopeval.core.store.reader import TRIALS_FILE, read_lines
    from sopeval.runner.step_server.audit_log import CALLS_FILE

    path = args.source / TRIALS_FILE if args.source.is_dir() else args.source
    # An audit trail has no scores, which a file of trials must have.
    read = read_lines if (path.parent / CALLS_FILE).is_file() else read_records
    lines: dict[Key, int] = {}  # where a key stands twice, the last line counts
    for number, record in read(path):
        lines[tuple(str(record.get(name, 0)) for name in _FLAGS)] = number
    if not lines:
        raise UsageError(f"{path} holds no trial yet. Name a finished run.")
    chosen = lines[_choose(sorted(lines), args)]
    record = next(record for number, record in read(path) if number == chosen)
    print_trace(record, conversations_of(record, path.parent), full=args.full)
    return 0


def _choose(keys: list[Key], args: argparse.Namespace) -> Key:
    for place, (name, flag) in enumerate(_FLAGS.items()):
        if (wanted := getattr(args, name)) is None:
            continue
        known = sorted({key[place] for key in keys})
        if wanted not in known:
            some = ", ".join(known[:_MOST_LISTED]) + (", ..." if len(known) > _MOST_LISTED else "")
            raise UsageError(f"No trial matches {flag} {wanted!r}. Choose from: {some}.")
        keys = [key for key in keys if key[place] == wanted]
    if len(keys) == 1:
        return keys[0]
    differing = {
        place: flag for place, flag in enumerate(_FLAGS.values()) if len({k[place] for k in keys}) > 1
    }
    for key in keys[:_MOST_LISTED]:
        notice(shlex.join(word for place, flag in differing.items() for word in (flag, key[place])))
    listed = f"the first {_MOST_LISTED} are" if len(keys) > _MOST_LISTED else "they are"
    raise UsageError(f"{len(keys):,} trials match, and {listed} above. Add {', '.join(differing.values())}.")
