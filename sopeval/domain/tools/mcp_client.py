"""Connect to a user's MCP server, and present its tools as a domain's."""

import asyncio
import atexit
import os
import shlex
import sys
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from mcp import Client, MCPError, StdioServerParameters, stdio_client, types

from sopeval.core.errors import ToolError, innermost
from sopeval.core.tools import ToolSpec
from sopeval.core.values import Json, structure
from sopeval.domain.tools.isolation import ToolCrash, ToolsDown
from sopeval.domain.tools.tool import DEFAULT_TIMEOUT, Dataset, Tool, flat_schema

T = TypeVar("T")
_SECONDS_TO_START = 60


def server_tools(
    command: Sequence[str] = (), url: str = "", cwd: Path | None = None, timeout: float = DEFAULT_TIMEOUT
) -> dict[str, Tool]:
    """Return the tools of the server that `command` starts, or at `url`. A process connects only once."""
    return _connection(tuple(command), url, cwd).tools(timeout)


def _spec(listed: types.Tool) -> ToolSpec:
    parameters = {"type": "object", "properties": {}} | flat_schema(listed.input_schema)
    return ToolSpec(name=listed.name, description=(listed.description or "").strip(), parameters=parameters)


class _Connection:
    """A connection to one server. It has its own event loop, since it outlives each run's loop."""

    def __init__(self, command: tuple[str, ...], url: str, cwd: Path | None) -> None:
        self._command, self._url, self._cwd = command, url, cwd
        self._loop = asyncio.new_event_loop()
        self._connecting = asyncio.Lock()
        self._client: Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._tools: list[types.Tool] = []
        threading.Thread(target=self._loop.run_forever, name="mcp tools", daemon=True).start()
        atexit.register(lambda: self._start(self._disconnect()).result())

    def tools(self, timeout: float) -> dict[str, Tool]:
        self._start(self._connected()).result()
        return {t.name: Tool(_spec(t), partial(self.call, t.name, timeout), timeout) for t in self._tools}

    def call(self, name: str, timeout: float, _data: Dataset, arguments: Mapping[str, Json]) -> Json:
        result = self._start(self._call(name, dict(arguments), timeout)).result()
        text = "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))
        if result.is_error:
            raise ToolError(text or f"{name} failed.")
        if (content := result.structured_content) is not None:
            # The SDK wraps a value that is not an object.
            if isinstance(content, dict) and set(content) == {"result"}:
                content = content["result"]
            if not isinstance(content, str):
                return content
        return text if (decoded := structure(text)) is None else decoded

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _call(self, name: str, arguments: dict[str, Json], timeout: float) -> types.CallToolResult:
        client = await self._connected()
        try:
            # A little longer than the caller waits: this only frees the request.
            return await client.call_tool(name, arguments, read_timeout_seconds=timeout + 1)
        except MCPError as error:
            if error.code != types.CONNECTION_CLOSED:
                raise ToolCrash(f"{name} failed: {error.message}") from None
            if self._client is client:
                self._client = None
            # Other trials' calls die with the server, so none of them may count against the model.
            raise self._down(f"it went away during a call to {name}") from None

    async def _connected(self) -> Client:
        async with self._connecting:
            if self._client is None or self._holder is None or self._holder.done():
                await self._disconnect()
                ready: asyncio.Future[Client] = self._loop.create_future()
                self._holder = asyncio.create_task(self._hold(ready))
                try:
                    self._client = await asyncio.wait_for(ready, _SECONDS_TO_START)
                except TimeoutError:
                    raise self._down(f"it listed no tools within {_SECONDS_TO_START} seconds") from None
            return self._client

    async def _hold(self, ready: asyncio.Future[Client]) -> None:
        """Keep the client open until cancelled. The SDK requires one task to both open and close it."""
        try:
            async with Client(self._url or self._process()) as client:
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
                self._tools = tools
                ready.set_result(client)
                await asyncio.Event().wait()
        except Exception as raised:  # from the process, the network or the protocol
            error = innermost(raised)
            if not ready.done():
                ready.set_exception(self._down(str(error) or type(error).__name__))

    def _process(self) -> Any:
        program, *arguments = self._command
        launch = StdioServerParameters(command=program, args=arguments, cwd=self._cwd, env=dict(os.environ))
        return stdio_client(launch, errlog=sys.__stderr__ or sys.stderr)

    async def _disconnect(self) -> None:
        self._client = None
        if self._holder is not None:
            self._holder.cancel()
            await asyncio.wait([self._holder], timeout=10)

    def _down(self, cause: str) -> ToolsDown:
        where = self._url.partition("?")[0].rpartition("@")[2] or shlex.join(self._command)  # no secrets
        return ToolsDown(f"Cannot use the MCP server `{where}`: {cause}. Check that it runs by itself.")


_connection = cache(_Connection)
