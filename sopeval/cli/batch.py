"""What the commands that call models share: their flags, and the settings that those give."""

import argparse
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sopeval.cli import flags
from sopeval.errors import UsageError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from sopeval.models.base import ModelSettings

M = TypeVar("M", bound="BaseModel")
_FLAG_NAMES = {"name": "model", "prices": "price", "faults": "fault"}


def add_model_flags(parser: argparse.ArgumentParser, temperature: float = 0, max_tokens: int = 4096) -> None:
    """`temperature` and `max_tokens` are for the help. Pass the same to `model_settings`."""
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
    add("--api-key-env", metavar="NAME", help="the variable that holds the key (default: the usual one)")
    add("--temperature", metavar="T", help=f"a number, or `unset` to send none (default: {temperature})")
    add(
        "--max-tokens", type=flags.count, metavar="N", help=f"output tokens in a turn (default: {max_tokens})"
    )
    add(
        "--price",
        type=prices,
        dest="prices",
        metavar="IN,OUT[,CACHED]",
        help="USD for a million tokens (default: what the provider or litellm says)",
    )
    add(
        "--request-timeout",
        type=flags.positive,
        metavar="S",
        help="seconds before a stalled request is sent again (default: 300)",
    )


def add_batch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch").add_argument
    add("--out", type=Path, metavar="DIR", help="the run folder; reuse it to resume (default: runs/<time>)")
    add("--concurrency", type=flags.count, metavar="N", help="trials at once for each model (default: 8)")
    add("--max-cost", type=flags.positive, metavar="USD", help="stop before the folder's total passes this")
    add("--scheduler", metavar="ADDRESS", help="run the trials on this Dask cluster")
    add("--workers", type=flags.count, metavar="N", help="run them on N Dask processes on this machine")


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="only count the trials, and estimate tokens and cost"
    )


def prices(text: str) -> dict[str, str]:
    if len(parts := text.split(",")) not in (2, 3):
        raise argparse.ArgumentTypeError(f"{text!r} is not two or three prices, as in 0.15,0.60")
    return dict(zip(("input", "output", "cached_input"), parts, strict=False))


def given(args: argparse.Namespace, kind: "type[BaseModel]") -> dict[str, Any]:
    """The flags that were typed and that are fields of `kind`."""
    return {name: value for name in kind.model_fields if (value := getattr(args, name, None)) is not None}


def checked(kind: type[M], values: Mapping[str, Any]) -> M:
    from pydantic import ValidationError

    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        flag = _FLAG_NAMES.get(name, name).replace("_", "-")
        raise UsageError(f"--{flag}: {problem['msg'].removeprefix('Value error, ')}.") from None


def model_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The typed flags that are settings of a model."""
    from sopeval.models.base import ModelSettings

    return {k: value for k, value in given(args, ModelSettings).items() if k not in ("concurrency", "name")}


def model_settings(args: argparse.Namespace, **defaults: Any) -> "list[ModelSettings]":
    """The models that the flags name. `defaults` are the command's own, for settings that were not typed."""
    from sopeval.models.base import DEFAULT_MODEL, ModelSettings

    if args.base_url is not None and not args.model_names:
        raise UsageError("--base-url needs --model: the name that the endpoint knows the model by.")
    shared = defaults | model_flags(args)
    names = dict.fromkeys(args.model_names or [DEFAULT_MODEL])
    return [checked(ModelSettings, shared | {"name": name}) for name in names]


def run_folder(args: argparse.Namespace) -> Path:
    return args.out or Path("runs") / datetime.now().strftime("%Y%m%d-%H%M%S")
