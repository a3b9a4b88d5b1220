"""The floors of all of SOP-Bench's tasks, and the CPU time that each mode's take.

python benchmarks/floors.py SOP_BENCH_DATA [MODE...]
"""

import asyncio
import sys
import time
from pathlib import Path

from sopeval.runner.floors import floor_tsr, run_floors
from sopeval.runner.plan import make_plan
from sopeval.runner.settings import RunSettings


def main(data: str, *modes: str) -> None:
    settings = RunSettings(domains=["all"], modes=list(modes or ("prompt", "mcp")), data=Path(data))
    plan = make_plan(settings)
    sizes = {each.domain.name: len(each.tasks) for each in plan.task_sets}
    rates, seconds = {name: [] for name in sizes}, []
    for name, mode in plan.modes.items():
        began = time.process_time()
        for each in plan.task_sets:
            rates[each.domain.name].append(floor_tsr(asyncio.run(run_floors(each, name, mode, settings))))
        seconds.append(time.process_time() - began)
    total = sum(sizes.values())
    pooled = [sum(rates[name][i] * sizes[name] for name in sizes) / total for i in range(len(seconds))]
    print(f"| Domain | {' | '.join(f'`{mode}`' for mode in plan.modes)} |\n|---|{'---:|' * len(seconds)}")
    for name, row in (rates | {f"all {total:,} tasks": pooled}).items():
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in row)} |")
    print(f"| CPU seconds | {' | '.join(f'{each:.0f}' for each in seconds)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
