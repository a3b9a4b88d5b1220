"""Run tasks under each delivery mode, and print the lift table.

examples:
  sopeval run --limit 5
  sopeval run --model reference --domain all --out runs/check
  sopeval run --model my-model --base-url http://127.0.0.1:8080/v1 --data SOP-Bench --out runs/mine
"""

import argparse
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from sopeval.cli import flags
from sopeval.errors import UsageError
from sopeval.terminal import notice

if TYPE_CHECKING:
    from sopeval.runner.settings import RunSettings


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--mode", action="append", dest="modes", metavar="MODE", help="may be repeated (default: prompt, mcp)"
    )
    add("--out", type=Path, metavar="DIR", help="the run folder; reuse it to resume (default: runs/<time>)")
    add("--repeats", type=flags.count, metavar="N", help="trials of each task in each mode (default: 1)")
    add("--winnable", action="store_true", help="only tasks that a faithful executor gets right")
    flags.add_task_flags(parser, "order_fulfillment")
    add = parser.add_argument_group("models").add_argument
    add(
        "--model",
        action="append",
        dest="model_names",
        metavar="M",
        help="provider/name, local/<hub id or folder>, reference, or a name at --base-url; "
        "may be repeated (default: a small local model)",
    )
    add("--base-url", metavar="URL", help="an OpenAI-compatible endpoint")
    add(
        "--api-key-env",
        metavar="NAME",
        help="the variable that holds the key (default: the provider's usual one)",
    )
    add("--temperature", metavar="T", help="a number, or `unset` to send none (default: 0)")
    add = parser.add_argument_group("limits").add_argument
    add("--concurrency", type=flags.count, metavar="N", help="trials at once for each model (default: 8)")
    add(
        "--max-turns",
        type=flags.count,
        metavar="N",
        help="model turns in a trial (default: grows with the SOP)",
    )
    add("--max-tokens", type=flags.count, metavar="N", help="output tokens in a turn (default: 4096)")
    add("--timeout", type=flags.positive, metavar="S", help="working seconds in a trial (default: no limit)")


def execute(args: argparse.Namespace) -> int:
    import asyncio

    from rich.console import Console

    from sopeval.runner.batch import run_batch
    from sopeval.runner.plan import make_plan
    from sopeval.runner.progress import Progress

    plan = make_plan(_settings(args))
    folder = args.out or Path("runs") / datetime.now().strftime("%Y%m%d-%H%M%S")
    try:
        result = asyncio.run(run_batch(plan, folder, Progress(Console(stderr=True), folder)))
    except KeyboardInterrupt:
        notice(f"Stopped. Finished trials are kept: run again with --out {folder} to resume.")
        raise
    if len(result.stopped) < len(plan.settings.models):
        _print_results(folder)
    if result.stopped:
        raise UsageError(" ".join(result.stopped.values()))
    if result.errors:
        notice(f"{len(result.errors)} trials ended in an error, such as: {result.errors[0]}")
        notice(f"Run again with --out {folder} to retry them.")
    return 1 if result.errors else 0


def _settings(args: argparse.Namespace) -> "RunSettings":
    from pydantic import ValidationError

    from sopeval.models.base import DEFAULT_MODEL, ModelSettings
    from sopeval.runner.settings import RunSettings

    if args.base_url is not None and not args.model_names:
        raise UsageError("--base-url needs --model: the name that the endpoint knows the model by.")
    given = {name: value for name, value in vars(args).items() if value is not None}
    shared = {name: given[name] for name in ModelSettings.model_fields if name in given}
    if args.temperature == "unset":
        shared["temperature"] = None
    try:
        names = dict.fromkeys(args.model_names or [DEFAULT_MODEL])
        models = [ModelSettings(name=name, **shared) for name in names]
        return RunSettings(
            models=models, **{name: given[name] for name in RunSettings.model_fields if name in given}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("name", "model").replace("_", "-")
        raise UsageError(f"--{flag}: {problem['msg']}.") from None


def _print_results(folder: Path) -> None:
    from sopeval.analysis.load import load_trials
    from sopeval.analysis.outcomes import Options
    from sopeval.report.build import build_tables
    from sopeval.report.formats import text

    flags.write_result(text(build_tables(load_trials([folder]), ["summary", "lift"], Options())), None)
