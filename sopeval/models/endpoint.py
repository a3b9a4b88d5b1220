"""Any OpenAI-compatible endpoint, through the `openai` library."""

import json
import os
from collections.abc import Mapping

import openai

from sopeval.errors import UsageError
from sopeval.models.base import ModelSettings, ModelUnusable
from sopeval.models.remote import RemoteModel, RequestFailed
from sopeval.values import Json

_CHECK_SECONDS = 5


class EndpointModel(RemoteModel):
    def __init__(self, settings: ModelSettings) -> None:
        if settings.api_key_env and not os.environ.get(settings.api_key_env):
            raise UsageError(
                f"--api-key-env names {settings.api_key_env}, which is not set. Export the key in it."
            )
        variable = settings.api_key_env or "OPENAI_API_KEY"
        super().__init__(settings.model_copy(update={"api_key_env": variable}))
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url,
            api_key=os.environ.get(variable, "").strip() or "none",
            timeout=settings.request_timeout,
            max_retries=0,
        )

    async def start(self) -> None:
        try:
            await self._client.get("/models", cast_to=str, options={"timeout": _CHECK_SECONDS})
        except openai.APIStatusError:
            return  # it is up, and many servers have no such route
        except openai.APIConnectionError:
            raise ModelUnusable(
                f"Nothing answers at {self.settings.base_url}. Start the server, or correct --base-url."
            ) from None

    async def send(self, request: dict[str, Json]) -> Mapping[str, Json]:
        try:
            # `post` skips the SDK's parsing, which hides the odd replies that we need to see.
            body: Mapping[str, Json] = json.loads(
                await self._client.post("/chat/completions", body=request, cast_to=str)
            )
        except openai.APIStatusError as error:
            raise RequestFailed(error.status_code, error.response.text) from None
        except (openai.APIConnectionError, ValueError) as error:
            raise RequestFailed(None, str(error)) from None
        return body

    async def close(self) -> None:
        await self._client.close()
