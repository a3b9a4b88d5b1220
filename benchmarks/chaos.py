"""A fifth of the requests fail and the run is killed ten times. It must end as a clean run does."""

import json
import random
import subprocess
import sys
import time

from harness import endpoint, measure, read_lines, scratch, sopeval_run

KILLS = 10
FLAGS = "--limit 200 --concurrency 32 --request-timeout 2"


def outcomes(folder):
    varying = ("latency_s", "transcript_at")
    records = read_lines(folder / "trials.jsonl")
    return sorted(json.dumps({k: v for k, v in record.items() if k not in varying}) for record in records)


def size(path):
    return path.stat().st_size if path.exists() else 0


def main():
    chance = random.Random(0)
    with scratch() as folder:
        clean, rough = folder / "clean", folder / "rough"
        with endpoint() as server:
            measure(sopeval_run(server, clean, FLAGS))
        # The moments go by progress, so that all ten fall inside the run on a machine of any speed.
        moments = sorted(chance.uniform(0, 0.9) * size(clean / "trials.jsonl") for _ in range(KILLS))
        with endpoint("--fail", 0.2, "--delay", 0.02) as server:
            command = sopeval_run(server, rough, FLAGS)
            for moment in moments:
                target = max(moment, size(rough / "trials.jsonl") + 1)
                with subprocess.Popen(
                    command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                ) as process:
                    while size(rough / "trials.jsonl") < target and process.poll() is None:
                        time.sleep(0.01)
                    time.sleep(chance.uniform(0, 0.2))
                    if process.poll() is not None:
                        sys.exit("The run ended before it could be killed.")
                    process.kill()
            measure(command)
            counts = server.counts()
        events = [line["event"] for line in read_lines(rough / "spend.jsonl")]
        found, same = outcomes(rough), outcomes(rough) == outcomes(clean)
    print(f"{KILLS} kills; {counts['failed']} of {counts['failed'] + counts['served']} requests failed")
    print(f"{len(found)} lines for {len(set(found))} trials; records equal to the clean run's: {same}")
    unanswered = events.count("sent") - events.count("reply") - events.count("refused")
    print(f"{counts['served']} replies served; {events.count('reply')} metered, {unanswered} unanswered")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
