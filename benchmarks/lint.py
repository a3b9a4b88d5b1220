"""The CPU time of `lint` on a domain, by the number of steps in its SOP.

    python benchmarks/lint.py

Every step calls a tool, yields an output of its own and one that all steps share, and branches on both.
It is timed as it is, with errors in every step, and in language 2 with Rules and a loop in every other step.
"""

import tempfile
import time
from pathlib import Path

from sopeval.domain.lint.check import lint_path

CONFIG = """
description = "A long SOP."
id_column = "id"
inputs = ["id", "items"]
distractors = ["note"]

[lookups.look]
description = "Look up a case."
key = "id"
returns = ["status"]

[lookups.note]
returns = ["status"]
"""
STEP = """
### {n}. Check {n}

**Tools:** `look`

**Constraints:**
- You MUST call `look` with `id`.

**Expected Output:**
- `status` (one of: open, closed; from `look`)
- `score_{n}` (number)

**Next:**
- If `status` is `closed` and `score_{n}` is above `5`, finish with `decision` = `no`.
"""
LAST = (
    "\n### {n}. Decide\n\nYou MUST answer yes or no.\n\n**Expected Output:**\n- `decision` (yes/no; answer)\n"
)
FAULTY = STEP.replace("and `score_{n}`", "and `scor_{n}`").replace("call `look`", "call `lok`")
LOOPING = STEP.replace("**Tools:**", "**For each:** `item` in `items`\n\n**Tools:**")
RULES = "---\nlanguage: 2\n---\n## Rules\n- After `look`, call `note`.\n- Call `look` at most `1000` times.\n"
VARIANTS = {"sound": ("", STEP), "errors": ("", FAULTY), "loops": (RULES, LOOPING)}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "domain.toml").write_text(CONFIG)
        (folder / "tasks.csv").write_text("id,items,status,decision\n1,[1],open,yes\n")
        for variant, (front, step) in VARIANTS.items():
            for steps in (2, 200, 2000):
                text = "".join(
                    (STEP if step is LOOPING and n % 2 else step).format(n=n) for n in range(1, steps)
                ) + LAST.format(n=steps)
                (folder / "long.sop.md").write_text(f"{front}# Long\n\n## Steps\n{text}")
                start = time.process_time()
                findings = lint_path(folder)
                seconds = time.process_time() - start
                assert variant != "sound" or not findings, findings[0]
                if steps > 2:  # the first run pays for imports
                    print(f"{variant:>6}, {steps:>4} steps: {seconds:.2f} s, {len(findings)} findings")


if __name__ == "__main__":
    main()
