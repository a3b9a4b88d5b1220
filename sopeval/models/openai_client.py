"""The client for any OpenAI-compatible endpoint, and for the providers that are one."""

import os
from datetime import UTC, datetime
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
from pydantic_core import to_json

from sopeval.core.records import Usage
from sopeval.core.values import Json
from sopeval.models.base import ModelSettings, ModelUnusable
from sopeval.models.catalog import list_prices, listing
from sopeval.models.chat_completions import Request, without
from sopeval.models.cost import cost_of
from sopeval.models.errors import RequestFailed, fatal_error
from sopeval.models.providers import prefers_responses
from sopeval.models.remote import RemoteModel, Response
from sopeval.models.secrets import read_key
from sopeval.models.wire import WIRES

_CHECK_SECONDS = 5
_NO_REPLY = (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError)
# The runner bounds the connections. Servers tend to close an idle one after five seconds.
_POOL = httpx2.Limits(max_connections=0, keepalive_expiry=4)


class EndpointModel(RemoteModel):
    def __init__(self, settings: ModelSettings, default_variable: str = "OPENAI_API_KEY") -> None:
        variable = settings.api_key_env or default_variable
        key = read_key(variable, required=settings.api_key_env is not None)
        super().__init__(settings.model_copy(update={"api_key_env": variable}))
        self._base = (settings.base_url or "").rstrip("/")
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url,
            api_key=key or "none",
            timeout=None,  # RemoteModel times the whole request, which a trickling reply cannot outlast
            max_retries=0,
            http_client=openai.DefaultAioHttpClient(limits=_POOL),
        )

    async def start(self) -> None:
        try:
            await self._client.get("/models", cast_to=httpx2.Response, options={"timeout": _CHECK_SECONDS})
        except openai.APIStatusError:
            return  # it is up, and many servers have no such route
        except _NO_REPLY as error:
            # A server that took the connection is up, however it then behaved.
            if isinstance(_root(error), aiohttp.ServerDisconnectedError | ConnectionResetError):
                return
            failure = RequestFailed(None, str(_root(error)))
            raise fatal_error(failure, self.settings, has_answered=False) or ModelUnusable(
                f"Nothing answers at {self.settings.base_url} ({type(_root(error)).__name__}). "
                "Start the server, or correct --base-url."
            ) from None

    async def send(self, request: Request) -> Response:
        api = request.get("api", "chat")
        url = f"{self._base}/{WIRES[api].path}"  # whole, as the SDK would join it to the base each time
        body = to_json(WIRES[api].write_request(without(request, ["api"])))
        try:
            # `post` skips the SDK's parsing, which hides the odd replies that we need to see.
            response = await self._client.post(url, content=body, cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            raise RequestFailed(error.status_code, error.response.text, error.response.headers) from None
        except _NO_REPLY as error:
            raise RequestFailed(None, str(_root(error)) or "the connection failed") from None
        return Response(response.content.decode("utf-8-sig", errors="replace"), api)

    async def close(self) -> None:
        await self._client.close()


class HostedModel(EndpointModel):
    """A `provider/name` that is reached as a plain endpoint, and priced from litellm's list."""

    def __init__(self, name: str, endpoint: ModelSettings) -> None:
        provider = name.partition("/")[0]
        super().__init__(endpoint, f"{provider.upper()}_API_KEY")
        self._name = name
        self.list_prices = list_prices(name)
        region = (urlsplit(self._base).hostname or "").removesuffix(".api.openai.com")
        self._uplift = listing(name).get(f"regional_processing_uplift_multiplier_{region}", 1)
        if self._api is None and prefers_responses(name):
            self._api = "responses"
        if provider == "openai" and (organization := os.environ.get("OPENAI_ORGANIZATION")):
            self._client.organization = organization

    async def start(self) -> None:
        """Do nothing: a provider's passing failure is for the retries to ride out."""

    def list_cost(self, body: Json, usage: Usage, cache_writes: int) -> float | None:
        prices = list_prices(self._name, usage.input_tokens or 0, body.get("service_tier"), datetime.now(UTC))
        cost = cost_of(usage, prices, cache_writes) if prices else None
        return cost and cost * float(self._uplift)


def _root(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error
