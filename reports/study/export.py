"""Reduce the study's run folders to scores that hold nothing of SOP-Bench's but task ids.

usage: python reports/study/export.py RUN_FOLDER...

It needs SOP-Bench's data (`sopeval fetch`, or SOPEVAL_DATA) for the baselines.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import sopeval
from sopeval.analysis.strict import same_arguments
from sopeval.domain.loader import load_domains
from sopeval.domain.tasks import Selection, load_tasks
from sopeval.records import result_hash
from sopeval.values import canonical

HERE = Path(__file__).parent
KEPT = """
    format model domain task_id mode repeat status correct expected_tools usage latency_s verified winnable
    turns longest_reply_tokens max_tokens oddities
"""
Record = dict[str, Any]


def score(record: Record) -> Record:
    """Arguments become the number of the expected call that they match, which is all that a table reads."""
    steps = record["expected_steps"]
    due = [call for step in steps for call in step["tool_calls"]]

    def bare(call: Record) -> Record:
        alike = (
            n for n, each in enumerate(due, 1) if each["name"] == call["name"] and same_arguments(call, each)
        )
        outcome = (
            {"result_hash": call["result_hash"]} if call["ok"] else {"error": result_hash(call["error"])}
        )
        return {"name": call["name"], "arguments": {"as": next(alike, 0)}, "ok": call["ok"]} | outcome

    return {name: record[name] for name in KEPT.split()} | {
        "tool_calls": [bare(call) for call in record["tool_calls"]],
        "expected_steps": [
            {"step": step["step"], "tool_calls": [bare(call) for call in step["tool_calls"]]}
            for step in steps
        ],
    }


def baselines(domain: str, drawn: set[str]) -> Record:
    """Always giving the commonest answer of the domain's official tasks, on those and on the ones drawn."""
    (loaded,) = load_domains([domain])
    tasks = load_tasks(loaded, Selection(source="official")).tasks
    ((commonest, count),) = Counter(canonical(task.expected) for task in tasks).most_common(1)
    right = sorted(task.id for task in tasks if task.id in drawn and canonical(task.expected) == commonest)
    shape = "branching" if loaded.sop.is_branching else "sequential"
    return {"shape": shape, "official_tasks": len(tasks), "majority": count, "majority_is_right_on": right}


def main(folders: list[str]) -> None:
    trials = sopeval.load_trials(folders)
    scores = [score(record) for _, record in sorted(trials.records(trials.frame), key=lambda pair: pair[0])]
    path = HERE / "trials.jsonl"
    path.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in scores))

    changed = ["source", "line", "transcript_at", "lenient", "ballot"]  # a place, or a function of the answer
    if not sopeval.load_trials(path).frame.drop(columns=changed).equals(trials.frame.drop(columns=changed)):
        sys.exit(f"{path} does not give the tables that the run folders do.")

    hashes = {
        name: entry.model_dump(include={"sop_hash", "tools_hash"})
        for manifest in trials.manifests.values()
        for name, entry in manifest.domains.items()
    }
    domains = {
        str(name): hashes[str(name)] | baselines(str(name), set(rows["task_id"]))
        for name, rows in trials.frame.groupby("domain")
    }
    (HERE / "domains.json").write_text(json.dumps(domains, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
