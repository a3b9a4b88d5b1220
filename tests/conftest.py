import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

from sopeval.cli.main import main
from tests.support.endpoint import Endpoint

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the developer's keys or data, or writes into the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in list(os.environ):
        if name.startswith(("SOPEVAL_", "OPENAI_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SOPEVAL_CACHE", str(tmp_path / "cache"))


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command line in this process. Words in the first argument are split at spaces."""

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def endpoint():
    """Start an OpenAI-compatible server on loopback: `endpoint(respond)`."""
    started = []

    def start(respond):
        started.append(Endpoint(respond))
        return started[-1]

    yield start
    for server in started:
        server.close()
