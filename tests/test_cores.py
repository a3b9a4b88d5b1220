"""Forked jobs give their results, fail as they would in the parent, and never outlive it."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sopeval.core import cores
from sopeval.core.cores import forked
from sopeval.core.errors import UsageError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)


@pytest.mark.parametrize(("count", "sizes"), [(0, [0]), (19, [19]), (20, [10, 10]), (100, [33, 33, 34])])
def test_shares_are_even_and_hold_each_item_once(count, sizes):
    assert list(map(len, cores.shares(count, 10))) == sizes
    assert [item for share in cores.shares(count, 10) for item in share] == list(range(count))


def test_a_process_with_threads_does_not_fork(monkeypatch):
    monkeypatch.undo()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(cores.usable_cores).result() == 1


def test_each_job_has_a_process_unless_it_is_alone():
    with forked([os.getpid] * 3) as wait:
        assert len({*wait(), os.getpid()}) == 4
    with forked([os.getpid]) as wait:
        assert wait() == [os.getpid()]


def test_a_job_whose_process_is_killed_is_done_by_the_parent():
    parent = os.getpid()

    def job():
        return "done" if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)

    with forked([job, lambda: "too"]) as wait:
        assert wait() == ["done", "too"]


def test_an_error_is_raised_in_the_parent_and_stops_the_other_jobs(capfd):
    def job():
        raise UsageError("Mend that row.")

    before = psutil.Process().children()
    with pytest.raises(UsageError, match="Mend that row"), forked([job, lambda: time.sleep(600)]) as wait:
        wait()
    assert psutil.Process().children() == before and not capfd.readouterr().err


def test_no_job_outlives_a_killed_parent():
    code = """
import time
from sopeval.core import cores
from sopeval.core import cores
cores.usable_cores = lambda: 2
with cores.forked([lambda: time.sleep(600)] * 2) as wait:
    print(flush=True)
    wait()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        parent.communicate(timeout=30)  # the jobs hold its stdout open for as long as they live
