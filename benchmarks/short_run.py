"""CPU of a whole run of 30 trials, from start to exit. Nearly all of it is fixed, and most is imports.

python benchmarks/short_run.py [--against CHECKOUT] [--rounds N]
"""

import argparse
import os
import statistics
import sys
from contextlib import chdir
from pathlib import Path

from harness import HERE, endpoint, measure, scratch


def cpu_of(checkout, flags):
    """Return the CPU seconds of one run with that checkout's code."""
    os.environ["PYTHONPATH"] = os.pathsep.join(str(checkout / part) for part in ("", "domains", "mock_tools"))
    with scratch() as folder, chdir(folder):
        return measure([sys.executable, "-m", "sopeval", "run", *flags.split()]).cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, run in turn")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each, of which the median is shown")
    options = parser.parse_args()
    checkouts = [path.resolve() for path in (HERE.parent, options.against) if path]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    with endpoint() as faithful, endpoint("--sloppy", 30) as sloppy:
        runs = {
            "faithful": f"--limit 15 --model m --base-url {faithful.url}",
            "sloppy": f"--limit 15 --model m --base-url {sloppy.url}",
            "no MCP": f"--limit 30 --mode prompt --model m --base-url {sloppy.url}",
            "reference": "--limit 15 --model reference",
        }
        print(f"{'run':10}{'CPU s':>8}" + (f"{'against':>9}{'ratio':>7}" if options.against else ""))
        for name, flags in runs.items():
            rounds = [[cpu_of(checkout, flags) for checkout in checkouts] for _ in range(options.rounds)]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:10}{ours:8.2f}", *(f"{cpu:8.2f}{ours / cpu:7.2f}" for cpu in theirs), flush=True)


if __name__ == "__main__":
    main()
