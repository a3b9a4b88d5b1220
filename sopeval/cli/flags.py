"""Flags and value types that several commands share, so that they mean the same everywhere."""

import argparse
import math
import sys
from pathlib import Path

from sopeval.errors import UsageError


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive(text: str) -> float:
    if not 0 < (value := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def fraction(text: str) -> float:
    if not 0 <= (value := _number(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return value


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def add_task_flags(parser: argparse.ArgumentParser, default_domain: str) -> None:
    group = parser.add_argument_group("tasks")
    add = group.add_argument
    add(
        "--domain",
        action="append",
        dest="domains",
        metavar="NAME|all|PATH",
        help=f"may be repeated; a folder's Python is run (default: {default_domain})",
    )
    add("--data", type=Path, metavar="DIR", help="SOP-Bench's data or checkout (default: $SOPEVAL_DATA)")
    add("--tasks", choices=["official", "generated"], help="default: official where there is data")
    add(
        "--tools",
        choices=["repaired", "upstream"],
        help="upstream keeps SOP-Bench's defects (default: repaired)",
    )
    add("--split", choices=["dev", "test", "all"], help="default: all")
    add(
        "--limit",
        type=count,
        metavar="N",
        help="tasks from each domain (default: all official, or 30 generated)",
    )
    add("--seed", type=int, metavar="N", help="draws and generates the tasks (default: 0)")


def write_result(content: str, out: Path | None) -> None:
    """Send a command's result to `--out`, or to stdout."""
    if out is None:
        sys.stdout.write(content)
        return
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--out: cannot write {out}: {error.strerror}. Name another file.") from None
