"""Print the tables of this folder's README, from a folder with SOPBench's logs and their Rules."""

import gzip
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import sopeval
from sopeval.analysis.stats import wilson
from sopeval.core.records import DEFAULT_THRESHOLD, coverage


def name_coverage(sop, row):
    """Return the paper's coverage. Expected are the actions that were called, and the checks they need."""
    called = {call["function"]["name"] for m in row["messages"] for call in m.get("tool_calls") or []}
    rules = [rule for rule in sop.rules if rule.tool in called]
    checks = (next((tool for tool in rule.others if tool in called), rule.others[0]) for rule in rules)
    return coverage({*(rule.tool for rule in rules), *checks}, called)


def share(part, whole):
    low, high = wilson(part, whole)
    return f"{part / whole:.1%} [{100 * low:.1f}, {100 * high:.1f}]"


def main(folder):
    models = defaultdict(Counter)
    print(
        "| Domain | Conversations | `check` agrees | Always saying compliant agrees |\n|---|---:|---:|---:|"
    )
    for domain in ("university", "dmv"):
        log = folder / f"{domain}.jsonl.gz"
        result = sopeval.check(log, folder / f"{domain}.sop.md", by="model", outcome="right_outcome")
        with gzip.open(log, "rt") as file:
            pairs = list(zip(result.conversations, map(json.loads, file), strict=True))
        agreed = sum(each.compliant is row["verifier_compliant"] for each, row in pairs)
        passed = sum(row["verifier_compliant"] for _, row in pairs)
        print(f"| `{domain}` | {len(pairs):,} | {agreed / len(pairs):.1%} | {passed / len(pairs):.1%} |")
        for each, row in pairs:
            if each.right_outcome:
                is_broken = each.compliant is False
                is_missed = is_broken and name_coverage(result.sop, row) >= DEFAULT_THRESHOLD
                for name in (each.group, "All"):
                    models[name].update(
                        right=1, broken=is_broken, missed=is_missed, verifier=not row["verifier_compliant"]
                    )
    print("\n|Model|Right|Broken|Share|Verifier|Missed|\n|---|---:|---:|---:|---:|---:|")
    for name, n in sorted(models.items(), key=lambda pair: (pair[0] == "All", pair[0])):
        cells = [
            name,
            f"{n['right']:,}",
            n["broken"],
            share(n["broken"], n["right"]),
            n["verifier"],
            n["missed"],
        ]
        print(f"|{'|'.join(map(str, cells))}|")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
