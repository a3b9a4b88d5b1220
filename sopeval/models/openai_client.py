"""The client for any OpenAI-compatible endpoint."""

import aiohttp
import httpx2
import openai
from pydantic_core import to_json

from sopeval.models.base import ModelSettings, ModelUnusable
from sopeval.models.chat_completions import Request
from sopeval.models.errors import RequestFailed
from sopeval.models.remote import RemoteModel, Response
from sopeval.models.secrets import read_key

_CHECK_SECONDS = 5
_NO_REPLY = (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError)
# The runner bounds the connections. Servers tend to close an idle one after five seconds.
_POOL = httpx2.Limits(max_connections=0, keepalive_expiry=4)


class EndpointModel(RemoteModel):
    def __init__(self, settings: ModelSettings) -> None:
        variable = settings.api_key_env or "OPENAI_API_KEY"
        key = read_key(variable, required=settings.api_key_env is not None)
        super().__init__(settings.model_copy(update={"api_key_env": variable}))
        # Whole, as the SDK would join it to the base again for each request.
        self._url = f"{(settings.base_url or '').rstrip('/')}/chat/completions"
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
            raise ModelUnusable(
                f"Nothing answers at {self.settings.base_url} ({type(_root(error)).__name__}). "
                "Start the server, or correct --base-url."
            ) from None

    async def send(self, request: Request) -> Response:
        try:
            # `post` skips the SDK's parsing, which hides the odd replies that we need to see.
            response = await self._client.post(self._url, content=to_json(request), cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            raise RequestFailed(error.status_code, error.response.text, error.response.headers) from None
        except _NO_REPLY as error:
            raise RequestFailed(None, str(_root(error)) or "the connection failed") from None
        return Response(response.content.decode("utf-8-sig", errors="replace"))

    async def close(self) -> None:
        await self._client.close()


def _root(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error
