"""Start the endpoint, and measure a client in a process of its own. For Linux and macOS."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Server:
    root: str

    @property
    def url(self):
        return f"{self.root}/v1"

    def counts(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.root}/counts") as response:
            return json.load(response)


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    peak_mb: float


@contextmanager
def endpoint(*flags):
    with subprocess.Popen(
        [sys.executable, HERE / "endpoint.py", *map(str, flags)], stdout=subprocess.PIPE
    ) as process:
        try:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="sopeval-benchmark-") as folder:
        yield Path(folder)


def sopeval_run(server, out, flags):
    """The command for generated tasks, with prices, so that the cost is metered as in a paid run."""
    fixed = f"-m sopeval run --model m --base-url {server.url} --tasks generated --price 1,3"
    return [sys.executable, *fixed.split(), "--out", out, *flags.split()]


def measure(command, **options):
    """The whole process, from start to exit."""
    began = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - began, peak_bytes / 1e6)


def measure_checkout(checkout, *arguments):
    """A sopeval command with that checkout's code, in an empty folder."""
    paths = os.pathsep.join(str(checkout.resolve() / part) for part in ("", "domains", "mock_tools"))
    # An installed package is compiled, so bytecode may be written.
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""}
    with scratch() as folder:
        return measure([sys.executable, "-m", "sopeval", *arguments], cwd=folder, env=variables)


def read_lines(path):
    with path.open("rb") as file:
        return [json.loads(line) for line in file]
