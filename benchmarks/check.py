"""Set the CPU and memory of `sopeval check` beside those of parsing the same JSON. See README.md."""

import argparse
import gzip
import json
import sys
from itertools import cycle, islice
from pathlib import Path

from harness import HERE, measure, scratch

PARSE = "import json, sys\nfor line in open(sys.argv[1], encoding='utf-8'): json.loads(line)"
# A finding gives exit status 1, which is no failure here.
CHECK = "import sys\nfrom sopeval.cli.main import main\nsys.exit(main(sys.argv[1:]) > 1)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, default=HERE.parent / "examples/support.jsonl", help="to repeat")
    parser.add_argument("--sop", type=Path, default=HERE.parent / "examples/support.sop.md")
    parser.add_argument("--conversations", type=int, default=100_000)
    args = parser.parse_args()
    with (gzip.open if args.log.suffix == ".gz" else open)(args.log, "rt", encoding="utf-8") as file:
        lines = file.readlines()
    with scratch() as folder:
        log, out = folder / "log.jsonl", folder / "verdicts.json"
        with log.open("w", encoding="utf-8") as file:
            file.writelines(islice(cycle(lines), args.conversations))
        parsing = measure([sys.executable, "-c", PARSE, log])
        flags = ["--sop", args.sop, "--format", "json", "--out", out]
        checking = measure([sys.executable, "-c", CHECK, "check", log, *flags])
        assert len(json.loads(out.read_text())["conversations"]) == args.conversations
        print(f"{args.conversations:,} conversations, {log.stat().st_size / 1e6:.0f} MB")
    ratio = checking.cpu_s / parsing.cpu_s
    print(f"json.loads: {parsing.cpu_s:.2f} s of CPU")
    print(f"check: {checking.cpu_s:.2f} s ({ratio:.1f} times), {checking.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
