"""Time and memory of large runs, and how busy many trials at once keep a slow endpoint."""

import argparse

from harness import endpoint, measure, scratch, sopeval_run

TASKS, REPEATS = 619, 25  # 15,475 trials, as many as in the paper
AT_ONCE = 500


def report(name, server, flags):
    with scratch() as folder:
        cost = measure(sopeval_run(server, folder, f"{flags} --concurrency 64"))
        with (folder / "trials.jsonl").open("rb") as file:
            trials = sum(1 for _ in file)
        size = sum(path.stat().st_size for path in folder.iterdir())
    print(
        f"{name}: {trials:,} trials, {server.counts()['served']:,} turns, {cost.wall_s:.0f} s, "
        f"{cost.cpu_s:.0f} s of CPU, {cost.peak_mb:.0f} MB of memory, {size / 1e6:.0f} MB on disk",
        flush=True,
    )
    return cost


def growth():
    """Two turns a trial, so that what each trial adds is not hidden by the turns."""
    with endpoint("--guess") as server:
        small, large = (
            report(f"growth, {n}x", server, f"--mode prompt --limit {TASKS} --repeats {n * REPEATS}")
            for n in (1, 10)
        )
    print(
        f"growth: {large.wall_s / small.wall_s:.1f}x the time, {large.cpu_s / small.cpu_s:.1f}x the CPU, "
        f"{large.peak_mb / small.peak_mb:.2f}x the memory"
    )


def full():
    """Whole conversations, half of them through the MCP server."""
    with endpoint() as server:
        report("full", server, f"--limit {TASKS} --repeats 13")


def busy():
    """From the first trial's first request to the last reply, so the ramps at both ends count."""
    with endpoint("--delay", 1) as server, scratch() as folder:
        cost = measure(
            sopeval_run(server, folder, f"--mode prompt --limit 100 --repeats 30 --concurrency {AT_ONCE}")
        )
        starts = server.counts()["waits"]
    share = len(starts) / (max(starts) + 1 - min(starts)) / AT_ONCE
    print(f"busy: {len(starts):,} turns of 1 s, {AT_ONCE} trials at once, endpoint {share:.1%} busy")
    print(f"busy: {cost.cpu_s:.0f} s of CPU in {cost.wall_s:.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (growth, full, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
