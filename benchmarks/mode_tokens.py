"""Each mode's input tokens as a multiple of `prompt`'s, with `reference` on the built-in domains.

python benchmarks/mode_tokens.py
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from sopeval.modes.registry import INFORMAL, MODES

TASKS = 30


def main() -> None:
    modes = [mode for mode in MODES if mode not in INFORMAL]  # `reference` cannot follow informal text
    tokens: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--model reference --domain all --tasks generated --limit {TASKS}".split()
        command = [sys.executable, "-m", "sopeval", "run", *flags, *(f"--mode={mode}" for mode in modes)]
        subprocess.run([*command, "--out", folder], check=True, stdout=subprocess.DEVNULL)
        for line in Path(folder, "trials.jsonl").read_bytes().splitlines():
            trial = json.loads(line)
            if trial["correct"] != trial["winnable"]:
                sys.exit(f"{trial['domain']} {trial['task_id']} is off the ceiling under {trial['mode']}.")
            for domain in (trial["domain"], "all"):
                tokens[domain, trial["mode"]] += trial["usage"]["input_tokens"]
    others = [mode for mode in modes if mode != "prompt"]
    print(f"| Domain | {' | '.join(f'`{mode}`' for mode in others)} |\n|---|{'---|' * len(others)}")
    for domain in [*sorted({domain for domain, _ in tokens} - {"all"}), "all"]:
        ratios = (f"{tokens[domain, mode] / tokens[domain, 'prompt']:.2f}" for mode in others)
        print(f"| {domain} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
