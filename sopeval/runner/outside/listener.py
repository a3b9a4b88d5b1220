"""Serve each trial's tools over streamable HTTP, at a secret path of one loopback port."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from sopeval.core.tools import Toolbox
from sopeval.runner.step_server.mcp import make_server
from sopeval.runner.step_server.transport import LARGEST_REQUEST

_HOST = "127.0.0.1"
_KEEP_ALIVE_S = 3600  # a connection that closed while the agent's model was thinking could lose a call


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # Ctrl-C must stop the batch, not this server alone


class Listener:
    def __init__(self) -> None:
        self._apps: dict[str, ASGIApp] = {}
        listening = socket.create_server((_HOST, 0), backlog=2048)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._origin = f"http://{_HOST}:{listening.getsockname()[1]}"
        config = uvicorn.Config(
            self._route,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listening]))

    async def close(self) -> None:
        self._server.should_exit = True
        await self._serving

    @asynccontextmanager
    async def serving(self, tools: Toolbox) -> AsyncIterator[str]:
        """Yield the URL of an MCP server of these tools. On exit it stops answering."""
        manager = StreamableHTTPSessionManager(
            make_server(tools), json_response=True, stateless=True, max_request_body_size=LARGEST_REQUEST
        )
        path = f"/{secrets.token_hex(16)}/mcp"
        async with manager.run():
            self._apps[path] = manager.handle_request
            try:
                yield self._origin + path
            finally:
                del self._apps[path]

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._apps.get(scope["path"].rstrip("/")) or PlainTextResponse("No trial is open here.", 404)
        await app(scope, receive, send)
