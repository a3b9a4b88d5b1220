"""The same trials on Dask."""

import os
import threading
from pathlib import Path

import pytest

from sopeval.core.store.spend import read_spend
from tests.batches.test_resume import outcomes
from tests.support.endpoint import faithful
from tests.support.runs import assert_refused

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.slow


def test_two_workers_on_loopback_survive_the_death_of_one(cli, endpoint):
    lock, listening, busy = threading.Lock(), set(), []
    me, before = psutil.Process(), set(psutil.Process().children())

    def respond(request):
        with lock:
            if len(server.requests) >= 50 and not busy:
                ours = [child for child in me.children() if child not in before]
                for process in (me, *ours):
                    sockets = process.net_connections()
                    listening.update(each.laddr.ip for each in sockets if each.status == "LISTEN")
                    if any(each.raddr and f":{each.raddr.port}/" in server.url for each in sockets):
                        busy.append(process)
                assert busy[0].pid != os.getpid()
                busy[0].kill()
        return faithful(request)

    server = endpoint(respond)
    line = "run --model m --limit 10 --price 1,1 --base-url"
    assert cli(f"{line} {endpoint(faithful).url} --out here").status == 0
    result = cli(f"{line} {server.url} --workers 2 --out run")
    assert result.status == 0, result.err
    assert (len(busy), listening) == (2, {"127.0.0.1"})
    assert outcomes("run") == outcomes("here")
    spent, needed = (read_spend(Path(folder))["m"] for folder in ("run", "here"))
    assert spent.sent > needed.sent
    assert spent.replies >= needed.replies  # equal where every lost trial was at its first request


def test_a_cluster_of_the_users_own_is_left_as_it_was_found(cli, endpoint, monkeypatch):
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    line = f"run --model m --base-url {endpoint(faithful).url} --limit 2"
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        monkeypatch.setenv("ONLY_HERE", "sk-the-worker-lacks-this")
        there = f"{line} --scheduler {cluster.scheduler_address} --out run"
        assert_refused(cli(f"{there} --api-key-env ONLY_HERE"), "Dask worker", "ONLY_HERE")
        assert cli(there).status == 0
        (plugins,) = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    assert not [name for name in plugins if name.startswith("sopeval")]
    assert cli(f"{line} --out here").status == 0
    assert outcomes("run") == outcomes("here")
    assert read_spend(Path("run")) == read_spend(Path("here"))


def test_a_scheduler_address_that_is_none_is_refused(cli):
    assert_refused(cli("run --model reference --scheduler tcp://127.0.0.1:port"), "--scheduler")
    assert_refused(cli("run --model reference --scheduler tcp://127.0.0.1:1 --workers 2"), "only one")
