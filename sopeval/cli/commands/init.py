"""Start a domain: a small working one, or a step SOP drafted from an informal one.

examples:
  sopeval init refunds
  sopeval init claims --from old/claims --model openai/gpt-6.1-terra
"""

import argparse
import shlex
from pathlib import Path

from sopeval.cli import options
from sopeval.cli.output import write_result
from sopeval.core.errors import UsageError, notice, printable

_DRAFT_TOKENS = 8192


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "name",
        nargs="?",
        type=Path,
        metavar="NAME",
        help="the new folder (default with --from: <its name>_steps)",
    )
    add(
        "--from",
        dest="source",
        type=Path,
        metavar="PATH",
        help="a .docx, PDF, SKILL.md or text file; or a folder with a sop.txt, whose Python is run",
    )
    options.add_model_flags(parser, max_tokens=_DRAFT_TOKENS)


def execute(args: argparse.Namespace) -> int:
    if args.source is not None:
        return _from_informal(args)
    if args.name is None or args.model_names:
        raise UsageError("Give a NAME for a starter domain, or --from PATH and --model M for a draft.")

    from sopeval.domain.scaffold import check_target, sop_path, write_starter

    check_target(args.name)
    write_starter(args.name)
    folder = shlex.quote(str(args.name))
    lines = [
        f"Wrote {sop_path(args.name)}, with domain.toml, tasks.csv and tools.py. Next:",
        f"  sopeval lint {folder}",
        f"  sopeval run --domain {folder} --model reference",
    ]
    write_result("".join(f"{printable(line)}\n" for line in lines))
    return 0


def _from_informal(args: argparse.Namespace) -> int:
    import asyncio

    from sopeval.domain.lint.check import as_text, lint_path, lint_text
    from sopeval.domain.lint.finding import Source
    from sopeval.domain.scaffold import check_target, sop_path, write_draft
    from sopeval.experiments.draft import default_folder, draft, open_thresholds, read_informal
    from sopeval.models.registry import make_model

    if len(args.model_names or ()) != 1:
        raise UsageError("--from needs one --model to write the draft.")
    (settings,) = options.model_settings(args, max_tokens=_DRAFT_TOKENS)
    informal = read_informal(args.source)
    folder = args.name or default_folder(args.source)
    check_target(folder)
    if settings.is_reference:
        raise UsageError(f"--model {settings.name} is scripted and cannot write. Name a language model.")
    model = make_model(settings)

    drafted = Source(sop_path(folder), asyncio.run(draft(informal, model, folder)))
    write_draft(folder, drafted.text, informal.source.text, informal.domain)
    notice(f"Wrote {drafted.path}. A model drafted it: check it against {informal.source.path}.")
    findings = lint_text(drafted.text, drafted.path, informal.domain)
    if informal.domain is None:
        notice("To run it, add a domain.toml and tasks. `sopeval init NAME` writes an example of each.")
    elif not any(finding.rule in ("syntax", "answer-unset") for finding in findings):
        findings = lint_path(folder.resolve())  # it loads, so its tasks can be checked too
    gaps = [f"  {printable(gap)}\n" for gap in open_thresholds(informal, drafted)] or ["  none found\n"]
    write_result(f"{as_text(findings)}\nThresholds that the source leaves unstated:\n{''.join(gaps)}")
    return 1 if findings else 0
