"""Each mode's input tokens as a multiple of `prompt`'s, with `reference` on the built-in domains.

    python benchmarks/mode_tokens.py [SOP_BENCH_DATA]

The data is for the `sop.txt` of the plain modes. `reference` cannot follow that, so they are given the
tokens of the task's `prompt` trial, with their own system prompt in place of its one at every turn.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from sopeval.core.store.reader import read_transcript
from sopeval.models.base import CHARACTERS_PER_TOKEN
from sopeval.runner.modes.registry import INFORMAL, MODES

TASKS = 30


def input_tokens(folder: Path) -> Counter[tuple[str, str]]:
    """By domain and mode."""

    def system_prompt(trial: dict) -> float:
        message = read_transcript(folder, trial["transcript_at"]).conversations[0][0]
        return len(json.dumps(message, ensure_ascii=False)) / CHARACTERS_PER_TOKEN

    records = map(json.loads, (folder / "trials.jsonl").read_bytes().splitlines())
    trials = {(trial["domain"], trial["task_id"], trial["mode"]): trial for trial in records}
    tokens: Counter[tuple[str, str]] = Counter()
    for (domain, task_id, mode), trial in trials.items():
        sent = trial["usage"]["input_tokens"]
        if mode in INFORMAL:
            twin = trials[domain, task_id, "prompt"]
            sent = twin["usage"]["input_tokens"] + twin["turns"] * (
                system_prompt(trial) - system_prompt(twin)
            )
        elif trial["correct"] != trial["winnable"]:
            sys.exit(f"{domain} {task_id} is off the ceiling under {mode}.")
        tokens[domain, mode] += sent
        tokens["all", mode] += sent
    return tokens


def main() -> None:
    data = [f"--data={folder}" for folder in sys.argv[1:]]
    modes = [mode for mode in MODES if data or mode not in INFORMAL]
    flags = f"--model reference --domain all --tasks generated --limit {TASKS}".split()
    command = [sys.executable, "-m", "sopeval", "run", *flags, *data, *(f"--mode={mode}" for mode in modes)]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, "--out", folder], check=True, stdout=subprocess.DEVNULL)
        tokens = input_tokens(Path(folder))
    others = [mode for mode in modes if mode != "prompt"]
    print(f"| Domain | {' | '.join(f'`{mode}`' for mode in others)} |\n|---|{'---|' * len(others)}")
    for domain in [*sorted({domain for domain, _ in tokens} - {"all"}), "all"]:
        ratios = (f"{tokens[domain, mode] / tokens[domain, 'prompt']:.2f}" for mode in others)
        print(f"| {domain} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
