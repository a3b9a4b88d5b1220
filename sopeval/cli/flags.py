"""Flags and value types that several commands share, so that they mean the same everywhere."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sopeval.domain.tasks import Selection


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


def add_threshold(add: Callable[..., object]) -> None:
    """`add` is the `add_argument` of the parser or group that the flag belongs in."""
    add(
        "--threshold",
        type=fraction,
        default=0.5,
        metavar="X",
        help="coverage that is adherent (default: 0.5)",
    )


def add_format(add: Callable[..., object], others: Sequence[str] = ("json",)) -> None:
    add("--format", choices=["text", *others], default="text", help="default: text")


def add_trial_flags(parser: argparse.ArgumentParser, modes: str) -> Callable[..., object]:
    """`modes` ends the help of `--mode`. Returns the group's `add_argument`, for the command's own flags."""
    add = parser.add_argument_group("trials").add_argument
    add("--mode", action="append", dest="modes", metavar="MODE", help=f"how the SOP is delivered{modes}")
    add("--repeats", type=count, metavar="N", help="trials of each task in each mode (default: 1)")
    add(
        "--winnable", action="store_true", default=None, help="only tasks that a faithful executor gets right"
    )
    add("--max-turns", type=count, metavar="N", help="model turns in a trial (default: grows with the SOP)")
    add("--timeout", type=positive, metavar="S", help="working seconds in a trial (default: no limit)")
    add("--no-lint", action="store_false", dest="lint", default=None, help="use an SOP that has lint errors")
    return add


def add_task_flags(
    parser: argparse.ArgumentParser, default_domain: str, generated: int = 30, split: bool = True
) -> None:
    group = parser.add_argument_group("tasks")
    add = group.add_argument
    add(
        "--domain",
        action="append",
        dest="domains",
        metavar="NAME|all|PATH",
        help=f"may be repeated; a folder's Python is run (default: {default_domain})",
    )
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="SOP-Bench's data or checkout (default: $SOPEVAL_DATA, or what `fetch` cached)",
    )
    add("--tasks", choices=["official", "generated"], help="default: official where there is data")
    add(
        "--tools",
        choices=["repaired", "upstream"],
        help="upstream keeps SOP-Bench's defects (default: repaired)",
    )
    if split:
        add("--split", choices=["dev", "test", "all"], help="default: all")
    add(
        "--limit",
        type=count,
        metavar="N",
        help=f"tasks from each domain (default: all in its file, or {generated} generated)",
    )
    add("--seed", type=int, metavar="N", help="draws and generates the tasks (default: 0)")


def selection(args: argparse.Namespace) -> "Selection":
    """What the flags of `add_task_flags` ask for."""
    from sopeval.domain.tasks import Selection

    given = {name: getattr(args, name, None) for name in ("data", "tools", "split", "limit", "seed")}
    return Selection(source=args.tasks, **{name: value for name, value in given.items() if value is not None})
