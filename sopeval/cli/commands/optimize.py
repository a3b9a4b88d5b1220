"""Have a model revise an SOP on the dev tasks, and score the winner once on the test tasks.

examples:
  sopeval optimize --domain my_domain --model my-model --base-url http://127.0.0.1:8080/v1 --out runs/better
  sopeval optimize --domain my_domain --model openai/gpt-6-luna --reviser openai/gpt-6.1-terra --max-cost 5

--limit counts the tasks of each split. The new SOP and its diff go in --out; the original is untouched.
"""

import argparse
from typing import TYPE_CHECKING

from sopeval.cli import options
from sopeval.cli.output import run_watched, write_result
from sopeval.core.errors import UsageError, notice

if TYPE_CHECKING:
    from sopeval.models.base import ModelSettings


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("revision").add_argument
    add("--rounds", type=options.count, default=3, metavar="N", help="revisions to try (default: 3)")
    add("--reviser", metavar="M", help="the model that rewrites steps (default: --model, as it is set)")
    add("--reviser-url", metavar="URL", help="the reviser's OpenAI-compatible endpoint, if it needs one")
    add("--reviser-price", type=options.prices, metavar="IN,OUT[,CACHED]", help="as --price, for --reviser")
    options.add_format(add)
    options.add_threshold(options.add_trial_flags(parser, " (default: prompt)"))
    options.add_task_flags(parser, "order_fulfillment", split=False)
    options.add_model_flags(parser)
    options.add_batch_flags(parser)


def execute(args: argparse.Namespace) -> int:
    import json
    from dataclasses import asdict

    from sopeval.experiments.optimize.loop import Optimizer, Unfinished
    from sopeval.experiments.optimize.result import as_text
    from sopeval.experiments.optimize.reviser import with_reviser_flags
    from sopeval.runner.progress import closing_lines
    from sopeval.runner.settings import RunSettings

    models, modes = options.model_settings(args), list(dict.fromkeys(args.modes or ["prompt"]))
    if len(models) > 1 or len(modes) > 1:
        raise UsageError("optimize fits an SOP to one model and one mode. Give one --model and one --mode.")
    values = options.given(args, RunSettings) | {"models": models, "modes": modes}
    settings, folder = options.checked(RunSettings, values), options.run_folder(args)
    optimizer = Optimizer(settings, _reviser(args, models[0]), args.threshold, folder, run_watched)
    try:
        result = optimizer.optimize(args.rounds)
    except Unfinished as unfinished:
        for line in closing_lines(unfinished.state, folder):
            notice(line)
        for label, queue in unfinished.state.queues.items():
            if queue.stopped:
                problem = UsageError(queue.stopped)
                is_reviser = args.reviser and label != models[0].label
                raise (with_reviser_flags(problem) if is_reviser else problem) from None
        return 1
    write_result(json.dumps(asdict(result), indent=2) + "\n" if args.format == "json" else as_text(result))
    return 0


def _reviser(args: argparse.Namespace, model: "ModelSettings") -> "ModelSettings":
    from sopeval.experiments.optimize.reviser import with_reviser_flags
    from sopeval.models.base import REFERENCE, ModelSettings

    alias = {"alias": f"{args.reviser or model.name} (reviser)"}
    if args.reviser is None:
        if args.reviser_url or args.reviser_price:
            raise UsageError(
                "--reviser-url and --reviser-price describe another model. Name it with --reviser."
            )
        reviser = model.model_copy(update=alias)
    else:
        own = {"name": args.reviser, "base_url": args.reviser_url, "prices": args.reviser_price}
        shared = {"temperature", "request_timeout"}
        if args.reviser_url and args.reviser_url == model.base_url:  # a key goes only where it was meant for
            shared.add("api_key_env")
        try:
            reviser = options.checked(
                ModelSettings, model.model_dump(include=shared, exclude_unset=True) | own | alias
            )
        except UsageError as problem:
            raise with_reviser_flags(problem) from None
    if reviser.base_url is None and reviser.name == REFERENCE:
        raise UsageError(f"{REFERENCE} is scripted, and cannot write. Name a model with --reviser.")
    return reviser
