"""The client for any OpenAI-compatible endpoint, and for the providers that are one."""

import asyncio
import os
from datetime import UTC, datetime
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import to_json

from sopeval.core.records import Usage
from sopeval.core.values import Json
from sopeval.models.base import ModelSettings, ModelUnusable
from sopeval.models.catalog import list_prices, listing
from sopeval.models.chat_completions import Request, without
from sopeval.models.cost import cost_of
from sopeval.models.errors import RequestFailed, fatal_error
from sopeval.models.http import HttpClient, NoReply
from sopeval.models.providers import prefers_responses
from sopeval.models.remote import RemoteModel, Response
from sopeval.models.secrets import read_key
from sopeval.models.wire import WIRES
from sopeval.version import __version__

_CHECK_SECONDS = 5
_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


class EndpointModel(RemoteModel):
    def __init__(self, settings: ModelSettings, default_variable: str = "OPENAI_API_KEY") -> None:
        variable = settings.api_key_env or default_variable
        key = read_key(variable, required=settings.api_key_env is not None)
        super().__init__(settings.model_copy(update={"api_key_env": variable}))
        self._client = HttpClient(settings.base_url or "", _headers(key))

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self._client.request("GET", "models"), _CHECK_SECONDS)
        except TimeoutError:
            raise self._unreachable(NoReply(TimeoutError())) from None
        except NoReply as failure:
            # A server that took the connection is up, however it then behaved.
            if not isinstance(failure.cause, aiohttp.ServerDisconnectedError | ConnectionResetError):
                raise self._unreachable(failure) from None
        except RequestFailed:
            return  # it is up, and many servers have no such route

    def _unreachable(self, failure: NoReply) -> Exception:
        return fatal_error(failure, self.settings, has_answered=False) or ModelUnusable(
            f"Nothing answers at {self.settings.base_url} ({type(failure.cause).__name__}). "
            "Start the server, or correct --base-url."
        )

    async def send(self, request: Request) -> Response:
        api = request.get("api", "chat")
        body = to_json(WIRES[api].write_request(without(request, ["api"])))
        return Response(await self._client.request("POST", WIRES[api].path, body), api)

    async def close(self) -> None:
        await self._client.close()


class HostedModel(EndpointModel):
    """A `provider/name` that is reached as a plain endpoint, and priced from litellm's list."""

    def __init__(self, name: str, endpoint: ModelSettings) -> None:
        provider = name.partition("/")[0]
        super().__init__(endpoint, f"{provider.upper()}_API_KEY")
        self._name = name
        self.list_prices = list_prices(name)
        region = (urlsplit(endpoint.base_url or "").hostname or "").removesuffix(".api.openai.com")
        self._uplift = listing(name).get(f"regional_processing_uplift_multiplier_{region}", 1)
        if self._api is None and prefers_responses(name):
            self._api = "responses"
        if provider == "openai" and (organization := os.environ.get("OPENAI_ORGANIZATION")):
            self._client.headers["openai-organization"] = organization

    async def start(self) -> None:
        """Do nothing: a provider's passing failure is for the retries to ride out."""

    def list_cost(self, body: Json, usage: Usage, cache_writes: int) -> float | None:
        prices = list_prices(self._name, usage.input_tokens or 0, body.get("service_tier"), datetime.now(UTC))
        cost = cost_of(usage, prices, cache_writes) if prices else None
        return cost and cost * float(self._uplift)


def _headers(key: str | None) -> dict[str, str]:
    """Return each request's headers, with those that OpenAI's own library takes from the environment."""
    headers = {
        "authorization": f"Bearer {key or 'none'}",
        "accept": "application/json",
        "content-type": "application/json",
        "user-agent": f"sopeval/{__version__}",
    }
    for name, variable in _ACCOUNT_HEADERS.items():
        if value := os.environ.get(variable, "").strip():
            headers[name] = value
    custom = (line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    return headers | {name.strip().lower(): value.strip() for name, colon, value in custom if colon}
