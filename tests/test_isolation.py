"""A user's tools, in Python or on an MCP server, can fail only their own call."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from sopeval.core.errors import UsageError
from sopeval.domain.loader import load_domains
from sopeval.domain.tools.environment import Environment
from sopeval.domain.tools.isolation import ToolsDown
from sopeval.domain.tools.tool import Dataset
from tests.support.folders import append, edit, starter, task_set
from tests.support.runs import trials

UNRULY = """
import os, subprocess, sys, time
print("noise at import")

@tool
def misbehave(how: str) -> str:
    if how == "print":
        print("noise from print")
        os.write(1, b"noise from C")
        subprocess.run([sys.executable, "-S", "-c", "print('noise from a child')"])
    while how == "spin":
        pass
    {"raise": lambda: [][0], "exit": sys.exit, "sleep": lambda: time.sleep(60)}.get(how, str)()
    return "done"
"""
SERVER = """
import os, sys
import anyio
from mcp.server.mcpserver import MCPServer

server = MCPServer("risk")

@server.tool()
def get_risk(customer_id: str) -> int:
    "Return a customer's fraud risk."
    return 90 if customer_id in ("C-905", "C-458", "C-819") else 10

@server.tool()
async def misbehave(how: str) -> str:
    if how == "die":
        os._exit(1)
    await anyio.sleep(60 if how == "sleep" else 0)
    return {"fine": "done"}[how]

server.run(*sys.argv[1:2], **({"port": int(sys.argv[2])} if sys.argv[1:] else {}))
"""


def tools_with(timeout):
    edit("refunds/domain.toml", "id_column", f"tool_timeout = {timeout}\nid_column")
    return Environment(load_domains(["refunds"])[0].tools, Dataset([]))


def unruly(timeout=30):
    append(starter() / "tools.py", UNRULY)
    return tools_with(timeout)


OVER_STDIO = f"command = {json.dumps([sys.executable, 'server.py'])}"


def served(setting=OVER_STDIO):
    (starter() / "tools.py").unlink()
    Path("refunds/server.py").write_text(SERVER)
    append("refunds/domain.toml", f"[mcp]\n{setting}\n")


def misbehave(tools, how):
    return asyncio.run(tools.call("misbehave", {"how": how}))


@pytest.mark.parametrize(
    ("how", "error"), [("raise", "misbehave failed: IndexError"), ("exit", "misbehave failed: SystemExit")]
)
def test_a_tool_that_raises_fails_that_call(how, error):
    tools = unruly()
    assert misbehave(tools, how).error.startswith(error)
    assert misbehave(tools, "fine").text == "done"


@pytest.mark.parametrize("how", ["sleep", "spin"])
def test_a_tool_that_hangs_holds_up_no_other_call(how):
    tools, before = unruly(timeout=1), set(threading.enumerate())

    async def both():
        calls = [asyncio.create_task(tools.call("misbehave", {"how": one})) for one in (how, "fine")]
        return [await finished for finished in asyncio.as_completed(calls)]

    first, second = asyncio.run(both())
    assert (first.text, second.error) == ("done", "misbehave gave no result within 1 seconds.")
    for thread in set(threading.enumerate()) - before if how == "spin" else ():
        thread.join(10)
        assert not thread.is_alive()


def test_what_a_tool_prints_goes_to_stderr(capfd):
    assert misbehave(unruly(), "print").ok
    print("result")
    out, err = capfd.readouterr()
    assert (out, err.count("noise")) == ("result\n", 4)


def test_printing_does_not_break_a_server_on_stdio(tmp_path):
    append(starter() / "tools.py", UNRULY)
    arguments = ["-c", '"$0" -m sopeval serve refunds --mode mcp | tee wire', sys.executable]

    async def use():
        launch = StdioServerParameters(command="sh", args=arguments, env=dict(os.environ), cwd=tmp_path)
        async with Client(launch) as client:
            started = await client.call_tool("run_sop", {"sop_name": "refunds"})
            run_id = json.loads(started.content[0].text)["run_id"]
            return await client.call_tool("misbehave", {"how": "print", "run_id": run_id})

    assert asyncio.run(use()).content[0].text == "done"
    assert all(json.loads(line)["jsonrpc"] for line in Path("wire").read_text().splitlines())


def test_built_in_tools_run_inline_and_their_bugs_are_not_the_models():
    tools = load_domains(["dangerous_goods"])[0].tools
    broken = Environment(tools, Dataset([{"product_id": "P_1"}]))
    with pytest.raises(KeyError):
        asyncio.run(broken.call("calculate_sds_label_score", {"product_id": "P_1", "sds_label_text": "x"}))


def test_a_domain_runs_on_its_own_mcp_server_which_may_fail_hang_and_die(cli):
    served()
    assert cli("run --domain refunds --model reference --out run").status == 0
    assert {(trial["correct"], trial["pa_coverage"]) for trial in trials()} == {(True, 1.0)}
    tools = tools_with(timeout=30)
    assert not misbehave(tools, "raise").ok and tools.troubles == {"misbehave": "crashed"}
    with pytest.raises(ToolsDown, match="went away"):
        misbehave(tools, "die")
    assert misbehave(tools, "fine").text == "done"
    edit("refunds/domain.toml", "tool_timeout = 30\n", "")
    assert "no result within 0.2 seconds" in misbehave(tools_with(timeout=0.2), "sleep").error
    assert misbehave(tools, "fine").text == "done"


def test_an_mcp_server_at_a_url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    served(f'url = "http://127.0.0.1:{port}/mcp"\nreads = ["get_risk"]')
    with subprocess.Popen([sys.executable, "refunds/server.py", "streamable-http", str(port)]) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            tasks = task_set()
            assert all(task.winnable for task in tasks.tasks)
        finally:
            server.kill()
    with pytest.raises(ToolsDown):
        misbehave(tasks.tools_for(tasks.tasks[0]), "fine")


@pytest.mark.parametrize("command", [["no-such-program"], [sys.executable, "-S", "-c", "pass"]])
def test_a_server_that_does_not_start_is_named(command):
    served(f"command = {json.dumps(command)}")
    with pytest.raises(UsageError, match="Cannot use the MCP server"):
        task_set()
