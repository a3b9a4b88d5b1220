"""Make tables from run folders or files of trials. No model is called.

examples:
  sopeval report runs/demo
  sopeval report runs/demo --table lift --threshold 1 --format csv --out lift.csv
"""

import argparse
from pathlib import Path

from sopeval.cli import flags
from sopeval.errors import unknown


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources", nargs="+", type=Path, metavar="RUN_OR_FILE", help="a run folder, or a JSONL file of trials"
    )
    add(
        "--table",
        action="append",
        default=[],
        metavar="NAME",
        help="summary, cells, lift, thresholds or cost; may be repeated (default: all)",
    )
    add("--format", choices=["text", "markdown", "csv", "json"], default="text", help="default: text")
    add("--out", type=Path, metavar="FILE", help="default: stdout")
    add(
        "--threshold",
        type=flags.fraction,
        default=0.5,
        metavar="X",
        help="coverage that is adherent (default: 0.5)",
    )
    add("--baseline", metavar="MODE", help="the mode that lifts are measured from (default: prompt)")


def execute(args: argparse.Namespace) -> int:
    from sopeval.analysis.load import load_trials
    from sopeval.analysis.options import Options
    from sopeval.report.build import build_tables
    from sopeval.report.formats import FORMATS

    trials = load_trials(args.sources)
    if args.baseline and args.baseline not in (modes := sorted(set(trials.frame["mode"]))):
        raise unknown("--baseline", args.baseline, modes)
    options = Options(threshold=args.threshold, baseline=args.baseline or Options.baseline)
    flags.write_result(FORMATS[args.format](build_tables(trials, args.table or ["all"], options)), args.out)
    return 0
