"""Findings for a reader, and for a program."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from sopeval.lint.finding import Finding
from sopeval.terminal import printable


def as_text(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    total = ", ".join(f"{n} {severity}{'s' * (n != 1)}" for severity, n in sorted(counts.items()))
    return f"{listing(findings)}{total or 'No findings'}.\n"


def listing(findings: Sequence[Finding]) -> str:
    """Each starts `file:line:`, which editors can jump to."""
    lines = ((f"{f.place}: {f.severity}: {f.rule}: {f.message}", f"  fix: {f.fix}") for f in findings)
    return "".join(f"{printable(line)}\n" for pair in lines for line in pair)


def as_json(findings: Sequence[Finding]) -> str:
    return json.dumps([asdict(finding) for finding in findings], indent=2, default=str) + "\n"
