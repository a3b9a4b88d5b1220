"""CPU of a whole run of 30 trials, from start to exit. Nearly all of it is fixed, and most is imports.

python benchmarks/short_run.py [--against CHECKOUT] [--rounds N]
"""

import argparse
import statistics
from pathlib import Path

from harness import HERE, endpoint, measure_checkout


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, run in turn")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each, of which the median is shown")
    options = parser.parse_args()
    checkouts = [path for path in (HERE.parent, options.against) if path]
    with endpoint() as faithful, endpoint("--sloppy", 30) as sloppy:
        runs = {
            "faithful": f"--limit 15 --model m --base-url {faithful.url}",
            "sloppy": f"--limit 15 --model m --base-url {sloppy.url}",
            "no MCP": f"--limit 30 --mode prompt --model m --base-url {sloppy.url}",
            "reference": "--limit 15 --model reference",
        }
        print(f"{'run':10}{'CPU s':>8}" + (f"{'against':>9}{'ratio':>7}" if options.against else ""))
        for name, flags in runs.items():
            rounds = [
                [measure_checkout(checkout, "run", *flags.split()).cpu_s for checkout in checkouts]
                for _ in range(options.rounds)
            ]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:10}{ours:8.2f}", *(f"{cpu:8.2f}{ours / cpu:7.2f}" for cpu in theirs), flush=True)


if __name__ == "__main__":
    main()
