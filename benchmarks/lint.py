"""The CPU time of `lint` on a domain, by the number of steps in its SOP.

    python benchmarks/lint.py

Every step calls a tool, yields an output of its own and one that all steps share, and branches on both.
"""

import tempfile
import time
from pathlib import Path

from sopeval.domain.lint.check import lint_path

CONFIG = """
description = "A long SOP."
id_column = "id"
inputs = ["id"]

[lookups.look]
description = "Look up a case."
key = "id"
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


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "domain.toml").write_text(CONFIG)
        (folder / "tasks.csv").write_text("id,status,decision\n1,open,yes\n")
        for steps in (2, 200, 2000, 6000):
            text = "".join(STEP.format(n=n) for n in range(1, steps)) + LAST.format(n=steps)
            (folder / "long.sop.md").write_text(f"# Long\n\n## Steps\n{text}")
            start = time.process_time()
            findings = lint_path(folder)
            seconds = time.process_time() - start
            assert not findings, findings[0]
            if steps > 2:  # the first run pays for imports
                print(f"{steps:>5} steps: {seconds:.2f} s")


if __name__ == "__main__":
    main()
