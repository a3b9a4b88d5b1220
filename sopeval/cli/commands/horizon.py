"""Measure how long a procedure a model can execute.

experiments:
  length             keep a running sum over many turns, and find the horizon
  self-conditioning  answer one turn after a history with errors in it
  window             the running sum with only the latest turns in view
  vote               the running sum with a majority vote at each turn
  single-turn        search for the most keys summed in one turn
  sop                follow generated SOPs of several lengths, under each delivery mode

examples:
  sopeval horizon --model my-model --base-url http://127.0.0.1:8080/v1 --turns 50 --out runs/sums
  sopeval horizon --model reference --experiment sop --steps 5 --steps 20 --samples 3
"""

import argparse
from functools import partial
from pathlib import Path

from sopeval.cli import options
from sopeval.cli.output import conclude, dry_run, run_watched
from sopeval.core.errors import UsageError

_MANY_TURNS = {"dataset", "cot", "turns", "keys_per_turn"}
_OWN_FLAGS = {
    "length": _MANY_TURNS,
    "self-conditioning": {*_MANY_TURNS, "error_rate"},
    "window": {*_MANY_TURNS, "window"},
    "vote": {*_MANY_TURNS, "votes"},
    "single-turn": {"dataset", "cot"},
    "sop": {"steps", "branching", "mode"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--experiment",
        choices=_OWN_FLAGS,
        default="length",
        metavar="NAME",
        help="listed below (default: length)",
    )
    add("--samples", type=options.count, metavar="N", help="rollouts or tasks in each setting (default: 20)")
    add("--seed", type=int, metavar="N", help="generates the tasks (default: 0)")
    options.add_dry_run(parser)
    add = parser.add_argument_group("the running sum").add_argument
    add(
        "--dataset",
        type=Path,
        metavar="DIR",
        help="holds test.jsonl and dictionary.json (default: generate them)",
    )
    add("--turns", type=options.count, metavar="N", help="turns in a rollout (default: 100)")
    add("--cot", action="store_true", default=None, help="ask the model to show its working")
    group = parser.add_argument_group("settings to compare", "Each may be repeated.")
    add = partial(group.add_argument, action="append", type=options.count, metavar="N")
    add("--keys-per-turn", metavar="K", help="keys in a turn of the running sum (default: 1)")
    add(
        "--error-rate",
        type=options.fraction,
        metavar="X",
        help="self-conditioning: share of wrong turns (default: 0, 0.25, 0.5, 0.75, 1)",
    )
    add("--window", help="window: earlier turns in view (default: 1, 25)")
    add("--votes", help="vote: replies in each vote (default: 10)")
    add("--steps", help="sop: its length, from 5 to 500 (default: 5, 10, 20, 50)")
    add("--branching", type=options.fraction, metavar="X", help="sop: share of steps that fork (default: 0)")
    add("--mode", type=str, metavar="MODE", help="sop: delivery mode (default: prompt, mcp, mcp-scoped)")
    options.add_model_flags(parser)
    options.add_batch_flags(parser)


def execute(args: argparse.Namespace) -> int:
    _refuse_idle_flags(args)
    from sopeval.experiments.horizon.plan import HorizonSettings, SumPlan, plan_sums
    from sopeval.experiments.horizon.sop_length import plan_chains

    values = options.given(args, HorizonSettings) | {"models": options.model_settings(args)}
    settings, folder = options.checked(HorizonSettings, values), options.run_folder(args)
    if args.dry_run and settings.experiment == "single-turn":
        raise UsageError(
            "--dry-run cannot size the single-turn search, which goes on while the model is right. "
            "Bound it with --max-cost."
        )
    plan = plan_chains(settings) if settings.experiment == "sop" else plan_sums(settings)
    if args.dry_run:
        return dry_run(plan, folder, "--samples")
    state = run_watched(plan, folder, settings)
    while isinstance(plan, SumPlan) and (following := plan.next_probes(folder, state)):
        plan, state = following, run_watched(following, folder, settings)
    return conclude(state, folder)


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    for name in sorted(set().union(*_OWN_FLAGS.values()) - _OWN_FLAGS[args.experiment]):
        if getattr(args, name) is not None:
            owners = " or ".join(experiment for experiment, own in _OWN_FLAGS.items() if name in own)
            raise UsageError(
                f"--{name.replace('_', '-')} does nothing in the {args.experiment} experiment. "
                f"Leave it out, or use --experiment {owners}."
            )
