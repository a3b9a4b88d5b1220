"""Reduce the study's run folders to scores that hold nothing of SOP-Bench's but task ids.

usage: python reports/study/export.py [--repeat] RUN_FOLDER...

The folders' cells (model, domain and mode) get new scores, and any other keeps its own. With --repeat the
scores go to repeat.jsonl, as a second run of trials that trials.jsonl holds.
It needs SOP-Bench's data (`sopeval fetch`, or SOPEVAL_DATA) for the baselines.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import sopeval
from sopeval.analysis.schema import to_trial
from sopeval.analysis.shareable import Numbering, withhold
from sopeval.analysis.trials import Trials
from sopeval.core.values import canonical
from sopeval.domain.loader import load_domains
from sopeval.domain.tasks import Selection, load_tasks

HERE = Path(__file__).parent
KEPT = """
    format model domain task_id mode repeat status correct expected_tools usage latency_s verified winnable
    turns longest_reply_tokens max_tokens oddities tool_calls expected_steps withheld
    decided_by compliant breach violations judge_version
"""
CELL = ("model", "domain", "mode")
HASHES = ("sop_hash", "tools_hash")
Record = dict[str, Any]


def score(record: Record) -> Record:
    """Reduce a record to its scores, as `report --shareable` does, less the numbers of its answers."""
    shared = withhold(to_trial(record, record["task_id"]), Numbering())
    return {name: shared[name] for name in KEPT.split() if name in shared}


def baselines(domain: str, drawn: set[str]) -> Record:
    """Score the commonest answer of a domain's official tasks, on those and on the ones drawn."""
    (loaded,) = load_domains([domain])
    tasks = load_tasks(loaded, Selection(source="official")).tasks
    ((commonest, count),) = Counter(canonical(task.expected) for task in tasks).most_common(1)
    right = sorted(task.id for task in tasks if task.id in drawn and canonical(task.expected) == commonest)
    shape = "branching" if loaded.sop.is_branching else "sequential"
    return {"shape": shape, "official_tasks": len(tasks), "majority": count, "majority_is_right_on": right}


def write_scores(path: Path, scores: list[Record]) -> None:
    path.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in scores))


def scores_of(trials: Trials) -> list[Record]:
    return [score(record) for _, record in sorted(trials.records(trials.frame), key=lambda pair: pair[0])]


def checked_scores(trials: Trials) -> list[Record]:
    scores = scores_of(trials)
    with tempfile.TemporaryDirectory() as scratch:
        write_scores(Path(scratch, "scores.jsonl"), scores)
        reread = sopeval.load_trials(Path(scratch, "scores.jsonl")).frame
    changed = ["source", "line", "transcript_at", "floors"]  # a place, or in a file of its own
    changed += ["lenient", "ballot", "label", "answer_hash", "marked"]  # of the answer or the task
    if not reread.drop(columns=changed).equals(trials.frame.drop(columns=changed)):
        sys.exit("The scores would not give the tables that the run folders do. Nothing was written.")
    return scores


def with_prose(scores: list[Record], folders: list[str]) -> list[Record]:
    """Keep what `report --prose-answers` gives, which cannot be worked out again without a transcript."""
    lenient = scores_of(sopeval.load_trials(folders, prose_answers=True))
    return [
        each | {"with_prose": {name: other[name] for name in ("status", "correct")}}
        for each, other in zip(scores, lenient, strict=True)
    ]


def main(folders: list[str], study: Path = HERE, *, repeat: bool = False) -> None:
    trials = sopeval.load_trials(folders)
    target = study / ("repeat.jsonl" if repeat else "trials.jsonl")
    cells = set(trials.frame[list(CELL)].itertuples(index=False, name=None))
    stored = map(json.loads, target.read_text().splitlines())
    kept = [each for each in stored if tuple(each[name] for name in CELL) not in cells]

    known = json.loads((study / "domains.json").read_text())
    fixed = known if repeat else {each["domain"] for each in kept}
    hashes = {name: {key: known[name][key] for key in HASHES} for name in fixed}
    for folder, manifest in trials.manifests.items():
        for name, entry in manifest.domains.items():
            its = entry.model_dump(include=set(HASHES))
            if hashes.setdefault(name, its) != its:
                sys.exit(
                    f"{folder} ran {name} with another SOP or other tools. Run every model on the same ones."
                )

    scores = kept + with_prose(checked_scores(trials), folders)
    if repeat:
        write_scores(target, scores)
        return
    domains = {
        name: hashes[name] | baselines(name, {each["task_id"] for each in scores if each["domain"] == name})
        for name in sorted({each["domain"] for each in scores})
    }
    write_scores(target, scores)
    (study / "domains.json").write_text(json.dumps(domains, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--repeat", action="store_true")
    given = parser.parse_args()
    main(given.folders, repeat=given.repeat)
