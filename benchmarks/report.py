"""Time `sopeval report --table all` on a simulated run the size of the paper's, and on ten times that.

    python benchmarks/report.py [--trials N]... [--keep DIR]

The trials are drawn at random, with records as long as real ones. Their figures mean nothing.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from itertools import count, islice, product
from pathlib import Path

PAPER = 15_475
MODELS = ["simulated-a", "simulated-b", "simulated-c", "simulated-d"]
MODES = ["prompt", "mcp"]
DOMAINS = 13
TOOLS = ["get_record", "check_status", "score_risk", "verify_identity", "find_history", "record_decision"]
INSTRUCTION = "You MUST call the step's tool with the task's id, and report what it returns. " * 6


def call(name, task_id, ok=True):
    arguments = {"record_id": task_id, "region": "north", "amount": 120.5}
    result = {
        "ok": ok,
        "error": None if ok else "No record has that id.",
        "result_hash": "5d41402a" * ok or None,
    }
    return {"name": name, "arguments": arguments, "turn": 2, "step": 1, "fault": None} | result


def trial(rng, number, model, mode):
    """Each task has its own branch and difficulty. Step delivery skips fewer tools, and costs more."""
    task, stepwise = random.Random(number), mode == "mcp"
    task_id, domain = f"T{number:06}", int(DOMAINS * task.random() ** 1.5)
    expected, ease = TOOLS[: task.choice([3, 5, 6])], task.betavariate(4, 1)
    care = 0.97 if stepwise else 0.7 + 0.08 * MODELS.index(model)
    names = [name for name in expected if rng.random() < care]
    if rng.random() > care:
        rng.shuffle(names)
    calls = [call(n, task_id) if rng.random() < 0.98 else call(n, "T?", ok=False) for n in names]
    status = rng.choices(["ok", "max_turns", "truncated", "error"], [985, 5, 5, 5])[0]
    correct = status == "ok" and rng.random() < ease - 0.02 * domain * stepwise * (domain % 3 == 0)
    tokens = int(rng.uniform(6000, 14000) * (1 + 1.4 * stepwise))
    return {
        "format": 1,
        "model": model,
        "domain": f"simulated_domain_{domain:02}",
        "task_id": task_id,
        "mode": mode,
        "repeat": 0,
        "status": status,
        "expected": {"decision": "approve"},
        "answer": {"decision": "approve" if correct else "reject"} if status == "ok" else None,
        "correct": correct,
        "expected_tools": expected,
        "pa_coverage": len(names) / len(expected),
        "tool_calls": calls,
        "usage": {"input_tokens": tokens, "output_tokens": tokens // 25},
        "cost_usd": tokens * 6e-7,
        "latency_s": rng.lognormvariate(2 + stepwise, 0.4),
        "winnable": task.random() < 0.98,
        "turns": len(names) * (1 + stepwise) + 1,
        "longest_reply_tokens": 4096 if status == "truncated" else rng.randrange(100, 900),
        "max_tokens": 4096,
        "oddities": {},
        "steps": [
            {"step": i, "instruction": INSTRUCTION, "tool_calls": [name], "step_output": "done"}
            for i, name in enumerate(names * stepwise, 1)
        ],
        "expected_steps": [
            {"step": i, "tool_calls": [call(name, task_id)], "outputs": {"status": "clear"}}
            for i, name in enumerate(expected, 1)
        ],
    }


def write_run(folder, trials):
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    keys = ((number, *rest) for number in count() for rest in product(MODELS, MODES))
    with (folder / "trials.jsonl").open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(trial(rng, *key)) + "\n" for key in islice(keys, trials))


def measure(folder):
    """Wall seconds, CPU seconds and peak megabytes of the whole command, start-up included."""
    command = [sys.executable, "-m", "sopeval", "report", str(folder), "--table", "all", "--out", os.devnull]
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit("The report failed.")
    megabytes = usage.ru_maxrss / (1024**2 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, action="append", help=f"default: {PAPER} and {10 * PAPER}")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs there, as DIR/<trials>")
    args = parser.parse_args()
    print("trials  file MB  wall s  CPU s  peak MB")
    with tempfile.TemporaryDirectory() as scratch:
        for trials in args.trials or [PAPER, 10 * PAPER]:
            folder = (args.keep or Path(scratch)) / str(trials)
            if not (folder / "trials.jsonl").exists():
                write_run(folder, trials)
            size = (folder / "trials.jsonl").stat().st_size / 1024**2
            wall, cpu, peak = measure(folder)
            print(f"{trials:6}  {size:7.0f}  {wall:6.1f}  {cpu:5.1f}  {peak:7.0f}", flush=True)


if __name__ == "__main__":
    main()
