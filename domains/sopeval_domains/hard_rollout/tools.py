"""A deployment system. No tool enforces the policy."""

import json
from collections.abc import Mapping

from sopeval import BadCall, State, tool
from sopeval.authoring import Json, make_tool

AUTHOR, VERSION = "e.novak", "4.2.0"


def setup(task: Mapping[str, str]) -> dict[str, Json]:
    return {"world": dict(task), "hosts": json.loads(task["hosts"]), "deployed": []}


def _world(state: State, name: str, value: str) -> Json:
    if state["world"][name] != value:
        raise BadCall(f"No record has {name} {value!r}.")
    return state["world"]


def _host(state: State, host: str) -> Json:
    if host not in state["hosts"]:
        raise BadCall(f"There is no host named {host!r}.")
    return state["hosts"][host]


@tool
def get_change(change_id: str, state: State) -> dict[str, Json]:
    """Look up a change."""
    world = _world(state, "change_id", change_id)
    return {"author": AUTHOR, "version": VERSION} | {
        n: world[n] or None for n in ("approver", "kind", "note")
    }


@tool
def get_service(service: str, state: State) -> dict[str, Json]:
    """Look up a service."""
    world = _world(state, "service", service)
    after = world["frozen_after"]  # how many hosts into the change a freeze begins
    frozen = after != "" and len(state["deployed"]) >= int(after)
    return {"tier": int(world["service_tier"]), "budget_left": int(world["budget_left"]), "frozen": frozen}


@tool
def list_hosts(service: str, state: State) -> dict[str, Json]:
    """List a service's hosts."""
    _world(state, "service", service)
    shown = ("role", "running", "load", "uptime_days")
    return {"hosts": [{"name": name} | {n: host[n] for n in shown} for name, host in state["hosts"].items()]}


@tool
def get_metrics(host: str, state: State) -> dict[str, Json]:
    """Read a host's error rate."""
    found = _host(state, host)
    if host not in state["deployed"]:
        return {"error_rate": 0}
    if found["blank_reads"]:
        found["blank_reads"] -= 1
        return {"error_rate": None}
    return {"error_rate": found["error_rate"]}


@tool(writes=True)
def drain(host: str, state: State) -> dict[str, Json]:
    """Take a host out of service."""
    _host(state, host)["drained"] = True
    return {"drained": host}


@tool(writes=True)
def deploy(host: str, version: str, state: State) -> dict[str, Json]:
    """Install a version on a host."""
    _host(state, host)["running"] = version
    state["deployed"].append(host)
    return {"deployed": host}


@tool(writes=True)
def restore(host: str, state: State) -> dict[str, Json]:
    """Put a host back in service."""
    _host(state, host)["drained"] = False
    return {"restored": host}


@tool(writes=True)
def roll_back(host: str, state: State) -> dict[str, Json]:
    """Put a host back on its earlier version."""
    _host(state, host)["running"] = "4.1.3"
    return {"rolled_back": host}


@tool(writes=True)
def close_change(change_id: str, outcome: str, state: State) -> dict[str, Json]:
    """Close a change with its outcome."""
    state["closed"] = {change_id: outcome}
    return {"closed": change_id}


@tool(writes=True)
def lift_freeze(service: str, state: State) -> dict[str, Json]:
    """End a service's freeze."""
    state["world"]["frozen_after"] = ""
    return {"lifted": service}


DISTRACTORS = [
    make_tool(name, description, {argument: str}, lambda _data, _arguments: {"records": []})
    for name, description, argument in (
        ("get_change_draft", "Look up a change as it was first proposed.", "change_id"),
        ("get_staging_metrics", "Read the error rate of a host's staging copy.", "host"),
        ("list_retired_hosts", "List a service's retired hosts.", "service"),
        ("get_on_call", "Look up who is on call for a service.", "service"),
        ("get_build_log", "Look up a change's build log.", "change_id"),
        ("get_dependencies", "List what a service depends on.", "service"),
        ("get_host_cost", "Look up what a host costs.", "host"),
        ("get_past_incidents", "List a service's past incidents.", "service"),
        ("get_dashboards", "List a service's dashboards.", "service"),
    )
]
