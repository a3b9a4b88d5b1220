"""Run tasks under each delivery mode, and print the lift table.

examples:
  sopeval run --limit 5
  sopeval run --model reference --domain all --out runs/check
  sopeval run --model my-model --base-url http://127.0.0.1:8080/v1 --data SOP-Bench --out runs/mine
"""

import argparse
from typing import TYPE_CHECKING

from sopeval.cli import batch, flags

if TYPE_CHECKING:
    from sopeval.runner.settings import RunSettings


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("trials").add_argument
    add(
        "--mode", action="append", dest="modes", metavar="MODE", help="may be repeated (default: prompt, mcp)"
    )
    add("--repeats", type=flags.count, metavar="N", help="trials of each task in each mode (default: 1)")
    add(
        "--winnable", action="store_true", default=None, help="only tasks that a faithful executor gets right"
    )
    add(
        "--max-turns",
        type=flags.count,
        metavar="N",
        help="model turns in a trial (default: grows with the SOP)",
    )
    add("--timeout", type=flags.positive, metavar="S", help="working seconds in a trial (default: no limit)")
    add(
        "--fault",
        action="append",
        type=_fault,
        metavar="KIND=RATE",
        help="make this share of tool calls fail in this way; may be repeated",
    )
    add(
        "--executor-model",
        dest="executor",
        metavar="M",
        help="carries out the planner mode's plan (default: the planner)",
    )
    add("--no-lint", action="store_false", dest="lint", default=None, help="run an SOP that has lint errors")
    add(
        "--logprobs",
        action="store_true",
        default=None,
        help="ask for log-probabilities, to record confidence",
    )
    flags.add_task_flags(parser, "order_fulfillment")
    batch.add_model_flags(parser)
    batch.add_batch_flags(parser)


def _fault(text: str) -> tuple[str, float]:
    kind, equals, rate = text.partition("=")
    if not (kind and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KIND=RATE, as in timeout=0.1")
    return kind, flags.fraction(rate)


def execute(args: argparse.Namespace) -> int:
    from sopeval.runner.plan import make_plan

    settings = _settings(args)
    folder = batch.run_folder(args)
    return batch.conclude(batch.run_watched(make_plan(settings), folder, settings), folder)


def _settings(args: argparse.Namespace) -> "RunSettings":
    from sopeval.runner.settings import RunSettings

    models = batch.model_settings(args)
    values = batch.given(args, RunSettings) | {"models": models, "faults": dict(args.fault or [])}
    if args.executor:
        values["executor_model"] = models[0].model_copy(update={"name": args.executor})
    return batch.checked(RunSettings, values)
