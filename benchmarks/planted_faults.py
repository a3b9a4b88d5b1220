"""How often `sopeval diagnose` ranks a planted fault's step first.

    python benchmarks/planted_faults.py --tasks 100 --seed 1

Each plant is one edit to a copy of a built-in domain: a number in rules.py, or a number, a
test or the order of its Next lines. The scripted executor then follows the faulty SOP, so that only the
labels disagree with it. A plant that loses no task is not counted.
"""

import argparse
import ast
import contextlib
import io
import json
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from sopeval.cli.main import main as sopeval
from sopeval.core.errors import UsageError
from sopeval.domain.loader import builtin_domains, load_domain
from sopeval.domain.tasks import Selection, load_tasks

Plant = tuple[str, str, str]  # its kind, its file, and the file's new text
_OPPOSITES = {"is `yes`": "is `no`", "is `no`": "is `yes`", "is not ": "is ", "is at least": "is below"}


def moved(value: float) -> list[float]:
    if isinstance(value, int):
        step = max(1, round(value / 5))
        return [value - step, value + step]
    return [round(value * 0.9, 3), round(value * 1.1, 3)]


def in_rules(path: Path) -> Iterator[Plant]:
    tree = ast.parse(path.read_text())
    indices = {id(part) for n in ast.walk(tree) if isinstance(n, ast.Subscript) for part in ast.walk(n.slice)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) in (int, float) and id(node) not in indices:
            right = node.value
            for node.value in moved(right):
                yield "threshold in a rule", path.name, ast.unparse(tree)
            node.value = right


def in_next_lines(path: Path) -> Iterator[Plant]:
    lines = path.read_text().split("\n")
    is_next = re.compile(r"- (If `.*|Otherwise), (go to|finish)").match

    def edited(kind: str, at: int, *new: str) -> Plant:
        return kind, path.name, "\n".join([*lines[:at], *new, *lines[at + len(new) :]])

    for at, line in enumerate(lines):
        if not is_next(line):
            continue
        if is_next(lines[at + 1]):
            yield edited("order of Next lines", at, lines[at + 1], line)
        if match := re.search(r"is (?:below|above|at least|at most) `([0-9.]+)`", line):
            for value in moved(json.loads(match[1])):
                yield edited("threshold in a Next line", at, line.replace(f"`{match[1]}`", f"`{value}`"))
        if test := next((test for test in _OPPOSITES if test in line), None):
            yield edited("test in a Next line", at, line.replace(test, _OPPOSITES[test], 1))


def command(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        sopeval([str(word) for word in words])
    return out.getvalue()


def planted_step(folder: Path, original: Path, selection: Selection) -> tuple[int, int] | None:
    """The step at which the faulty walk first differs from the right one, and the tasks that it loses."""
    try:
        right, wrong = (load_tasks(load_domain(each), selection).tasks for each in (original, folder))
    except UsageError:  # the plant leaves a later step impossible, which `run` would say
        return None
    steps: Counter[int] = Counter()
    for good, bad in zip(right, wrong, strict=True):
        if good.winnable and bad.winnable is False and good.expected_steps and bad.expected_steps:
            shared = [
                (a, b)
                for a, b in zip(good.expected_steps, bad.expected_steps, strict=False)
                if a.step == b.step
            ]
            steps[next((a.step for a, b in shared if a != b), shared[-1][0].step)] += 1
    return (steps.most_common(1)[0][0], steps.total()) if steps else None


def plants(scratch: Path) -> Iterator[tuple[str, Path, Path]]:
    """Each plant's kind, the original domain, and a copy that holds the plant."""
    for name, original in builtin_domains().items():
        edits = list(in_next_lines(original / f"{name}.sop.md"))
        edits += in_rules(original / "rules.py") if (original / "rules.py").exists() else []
        for number, (kind, file, text) in enumerate(edits):
            folder = scratch / f"{name}-{number}" / name
            shutil.copytree(original, folder, ignore=shutil.ignore_patterns("__*"))
            (folder / file).write_text(text)
            yield kind, original, folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    selection = Selection(source="generated", limit=args.tasks, seed=args.seed)
    flags = (
        f"--model reference --mode prompt --tasks generated --no-lint --limit {args.tasks} --seed {args.seed}"
    )
    results: dict[str, list[bool]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for kind, original, folder in plants(Path(scratch)):
            if (planted := planted_step(folder, original, selection)) is None:
                continue
            step, lost = planted
            command("run", *flags.split(), "--domain", folder, "--out", folder.parent / "run")
            (diagnosis,) = json.loads(command("diagnose", folder.parent / "run", "--format", "json"))
            top = diagnosis["steps"][0]
            for group in (kind, "loses 3 tasks or more" if lost >= 3 else "loses 1 or 2 tasks", "all"):
                results[group].append(top["step"] == step)
            if top["step"] != step:
                print(f"{folder.parent.name}: step {step} loses {lost}, and step {top['step']} is first")
                evidence = " ".join(top["causes"][0]["evidence"])
                results["misses with a warning"].append(bool(re.search("weak|as well|No pattern", evidence)))
    for group, found in sorted(results.items()):
        print(f"{group}: {sum(found)} of {len(found)}")


if __name__ == "__main__":
    main()
