"""What `--max-cost` and a streak of errors let start. The trials are stubs, and the batch is real."""

import asyncio
import itertools
import random
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from sopeval.core.records import Transcript, Trial, TrialKey, Usage
from sopeval.core.store.manifest import Manifest
from sopeval.models.base import Model, ModelSettings, Prices, Reply
from sopeval.runner import batch
from sopeval.runner.limits import STREAK
from sopeval.runner.plan import Plan
from sopeval.runner.settings import BatchOptions
from tests.support.endpoint import error, faithful
from tests.support.runs import trials

UNKNOWN = dict.fromkeys(["answer", "correct", "expected_tools", "pa_coverage", "latency_s"])


class Billed(Model):
    """Bills a millionth of a dollar for each token that it is told of."""

    async def complete(self, messages, tools, sampling=None):
        return Reply({}, "", [], Usage(input_tokens=messages[0], output_tokens=0))


@dataclass
class Stubs(Plan):
    cost: object = lambda key: 0.01
    fails: object = lambda key: False
    seconds: object = lambda key: 0.002
    names: str = "m"
    domains: str = "ab"
    modes: str = "xy"
    tasks: int = 100
    running: int = 0
    beside: list = field(default_factory=list)
    """How many trials were in progress as each one started."""

    @property
    def models(self):
        return [ModelSettings(name=name, prices=Prices(input=1, output=0)) for name in self.names]

    def keys(self, model):
        for domain, task, mode in itertools.product(self.domains, range(self.tasks), self.modes):
            yield TrialKey(model, domain, str(task), mode, 0)

    def make_model(self, settings):
        return Billed()

    def manifest(self):
        return Manifest(settings={}, conditions={}, models={}, modes=[], domains={})

    async def run(self, key, models):
        self.beside.append(self.running)
        self.running += 1
        await asyncio.sleep(self.seconds(key))
        reply = await models[key.model].complete([round(self.cost(key) * 1e6)], [])
        self.running -= 1
        ending = {"status": "ok"}
        if self.fails(key):
            ending = {"status": "error", "error": f"request {len(self.beside)} was refused"}
        spent = {"usage": reply.usage, "cost_usd": reply.cost_usd, "turns": 1}
        trial = Trial(**key._asdict(), **UNKNOWN, **ending, **spent, expected={}, tool_calls=[])
        return trial, Transcript(**key._asdict(), conversations=[])

    def go(self, **options):
        return asyncio.run(asyncio.wait_for(batch.run_batch(self, Path("run"), BatchOptions(**options)), 60))


@pytest.fixture(autouse=True)
def no_stagger(monkeypatch):
    monkeypatch.setattr(batch, "_SECONDS_BETWEEN_FIRST_STARTS", 0)


@pytest.mark.parametrize("dearer", [20, 1000])
@pytest.mark.parametrize(
    "dear", [{"domain": "b"}, {"mode": "y"}, {"model": "o"}, {"domain": "b", "mode": "y"}]
)
def test_max_cost_holds_when_dear_trials_follow_cheap_ones(dear, dearer):
    def cost(key):
        return 0.5 if dear.items() <= key._asdict().items() else 0.5 / dearer

    state = Stubs(cost, names="mno", tasks=40).go(max_cost=15, concurrency=256)
    assert state.over_budget
    assert 14 <= state.spend.known_usd <= 15.001


def test_max_cost_holds_when_a_resumed_run_adds_a_dear_domain():
    def cost(key):
        return 0.01 if key.domain == "a" else 0.7

    assert not Stubs(cost, domains="a").go(max_cost=7, concurrency=64).left
    assert 6 <= Stubs(cost).go(max_cost=7, concurrency=64).spend.known_usd <= 7


def test_many_dear_models_do_not_all_make_their_first_trial_at_once():
    assert Stubs(lambda key: 0.33, names="mnopqrst").go(max_cost=1).spend.known_usd < 1.35


def test_a_roomy_limit_barely_slows_a_run():
    plan = Stubs(domains="abcdefgh", tasks=40)
    assert not plan.go(max_cost=50, concurrency=32).left
    assert (max(plan.beside), plan.beside.count(0) <= 30) == (31, True)


def test_a_streak_stops_a_model_whatever_the_wording(cli, endpoint):
    def refusing(request):
        if request["messages"][-1]["role"] == "tool":
            return error(400, f"Unsupported role (request {len(server.requests):x})")
        return faithful(request)

    server = endpoint(refusing)
    result = cli(f"run --model m --base-url {server.url} --limit 45 --out run")
    assert (result.status, STREAK <= len(trials()) <= STREAK + 8) == (2, True)
    for words in ("in a row", "Unsupported role", "run again"):
        assert words in result.err.splitlines()[-1]


def test_a_streak_across_domains_stops_only_that_model():
    state = Stubs(fails=lambda key: key.model == "m", names="mn", domains="abcdef").go()
    assert (state.queues["m"].errors <= 2 * (STREAK + 8), state.queues["n"].left) == (True, 0)


@pytest.mark.parametrize(("part", "name", "where"), [("domain", "a", "in a "), ("mode", "y", "under y")])
def test_a_broken_domain_or_mode_is_left_out_and_the_rest_runs(part, name, where):
    plan = Stubs(fails=lambda key: getattr(key, part) == name)
    queue = plan.go().queues["m"]
    assert (queue.done, queue.errors <= 2 * (STREAK + 8), where in queue.stopped) == (200, True, True)
    assert plan.beside.count(0) < 100


@pytest.mark.parametrize("error_seconds", [0, 0.02])
def test_scattered_errors_stop_nothing_even_on_resume(error_seconds):
    broken = set(map(str, random.Random(0).sample(range(100), 30)))

    def seconds(key):
        return error_seconds if key.task_id in broken else 0.005

    for domains in ("a", "ab"):
        plan = Stubs(fails=lambda key: key.task_id in broken, seconds=seconds, domains=domains)
        queue = plan.go(concurrency=64).queues["m"]
        assert queue.done == 140 * len(domains)
        assert domains == "ab" or not queue.stopped


def test_one_broken_task_stops_nothing_however_many_trials_it_has():
    plan = Stubs(fails=lambda key: key.task_id == "0", modes="abcdefghijklmnopqrstuvwxyz", tasks=3)
    assert plan.go(concurrency=1).queues["m"].stopped is None
