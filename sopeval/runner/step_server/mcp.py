"""An MCP server for one SOP run, and a Toolbox that reaches it through the SDK's client."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from mcp import Client, types
from mcp.server.lowlevel import Server

from sopeval.core.tools import Toolbox, ToolResult, ToolSpec
from sopeval.core.values import Json
from sopeval.version import __version__

# Beside the result, where no model sees them.
_FAULT, _REFUSED = "sopeval/fault", "sopeval/refused"


@dataclass(frozen=True)
class Followed(ToolResult):
    """A result with a second block of text, which leaves the first as the tool gave it."""

    then: str = ""


def make_server(tools: Toolbox, instructions: str | None = None) -> Server[Any]:
    async def list_tools(_context: Any, _params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
                for spec in tools.specs
            ]
        )

    async def call_tool(_context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        result = await tools.call(params.name, params.arguments or {})
        texts = [result.text, result.then] if isinstance(result, Followed) else [result.text]
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts],
            is_error=not result.ok,
            _meta={n: v for n, v in ((_FAULT, result.fault), (_REFUSED, result.refused)) if v} or None,
        )

    return Server(
        "sopeval",
        version=__version__,
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


@dataclass(frozen=True)
class McpTools:
    client: Client
    specs: Sequence[ToolSpec]

    async def call(self, name: str, arguments: Mapping[str, Json]) -> ToolResult:
        result = await self.client.call_tool(name, dict(arguments))
        text = "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))
        meta = result.meta or {}
        return ToolResult(text, ok=not result.is_error, fault=meta.get(_FAULT), refused=_REFUSED in meta)


@asynccontextmanager
async def connect(server: Server[Any]) -> AsyncIterator[McpTools]:
    """Connect in memory: a process for each trial would cost a thousand times as much."""
    async with Client(server) as client:
        listing = await client.list_tools()
        yield McpTools(
            client,
            [
                ToolSpec(name=tool.name, description=tool.description or "", parameters=tool.input_schema)
                for tool in listing.tools
            ],
        )
