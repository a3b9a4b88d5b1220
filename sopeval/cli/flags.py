"""Flags and value types that several commands share, so that they mean the same everywhere."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sopeval.errors import UsageError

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


def add_trial_limits(add: Callable[..., object]) -> None:
    add("--max-turns", type=count, metavar="N", help="model turns in a trial (default: grows with the SOP)")
    add("--timeout", type=positive, metavar="S", help="working seconds in a trial (default: no limit)")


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


def write_result(content: str, out: Path | None, sources: Sequence[Path] = ()) -> None:
    """Send a command's result to `--out`, or to stdout. It never replaces `sources`, or any run's records."""
    if out is None:
        sys.stdout.write(content)
        return
    try:
        _refuse_overwriting(out, sources)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--out: cannot write {out}: {error.strerror}. Name another file.") from None


def _refuse_overwriting(out: Path, sources: Sequence[Path]) -> None:
    from sopeval.store.manifest import MANIFEST_FILE
    from sopeval.store.reader import TRANSCRIPTS_FILE, TRIALS_FILE
    from sopeval.store.spend import SPEND_FILE

    records = (TRIALS_FILE, TRANSCRIPTS_FILE, SPEND_FILE, MANIFEST_FILE)
    if out.is_file() and (out.resolve().name in records or any(map(out.samefile, sources))):
        raise UsageError(f"--out: {out} holds the records of a run, which would be lost. Name another file.")
