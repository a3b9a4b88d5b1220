"""Compare what a model knows of an SOP with what it does.

On each task the model says what the SOP requires, writes a plan that is run without it, and executes.

examples:
  sopeval knowing --model reference --limit 5
  sopeval knowing --model my-model --base-url http://127.0.0.1:8080/v1 --domain all --out runs/gap
"""

import argparse

from sopeval.cli import options
from sopeval.cli.output import conclude, dry_run, run_watched


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_dry_run(parser)
    options.add_trial_flags(parser, " when it executes; may be repeated (default: prompt)")
    options.add_task_flags(parser, "order_fulfillment")
    options.add_model_flags(parser)
    options.add_batch_flags(parser)


def execute(args: argparse.Namespace) -> int:
    from sopeval.experiments.knowing.plan import plan_knowing
    from sopeval.runner.settings import RunSettings

    values = {"modes": ["prompt"], **options.given(args, RunSettings), "models": options.model_settings(args)}
    settings, folder = options.checked(RunSettings, values), options.run_folder(args)
    plan = plan_knowing(settings, args.dry_run)
    if args.dry_run:
        return dry_run(plan, folder)
    return conclude(run_watched(plan, folder, settings), folder)
