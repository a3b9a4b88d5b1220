"""Any provider that litellm knows, as `provider/name`."""

import contextlib
import io
import os
import warnings
from collections.abc import Mapping
from typing import Any

from sopeval.errors import UsageError
from sopeval.models.base import ModelSettings
from sopeval.models.remote import RemoteModel, RequestFailed
from sopeval.values import Json


class ProviderModel(RemoteModel):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._litellm = _import_litellm()
        self._key = os.environ.get(settings.api_key_env) if settings.api_key_env else None
        provider = settings.name.partition("/")[0]
        if provider not in self._litellm.provider_list:
            raise UsageError(
                f"Unknown model {settings.name!r}: litellm has no provider {provider!r}. "
                "Use provider/name, local/<hub id or folder>, or add --base-url."
            )
        if self._key is None:
            with contextlib.redirect_stdout(io.StringIO()):
                missing = self._litellm.validate_environment(settings.name)["missing_keys"]
            if names := settings.api_key_env or " and ".join(missing):
                raise UsageError(f"{settings.name} needs a key or setting that is missing. Export {names}.")

    async def send(self, request: dict[str, Json]) -> Mapping[str, Json]:
        try:
            response = await self._litellm.acompletion(
                **request | {"messages": [dict(message) for message in request["messages"]]},
                api_key=self._key,
                timeout=self.settings.request_timeout,
                max_retries=0,
            )
        except Exception as error:  # litellm's errors share no base class
            unreachable = "connect" in str(error).casefold()
            raise RequestFailed(
                None if unreachable else getattr(error, "status_code", None), str(error)
            ) from None
        body: dict[str, Json] = response.model_dump()
        usage = body.get("usage") or {}
        if usage.get("prompt_tokens") and usage.get("cost") is None:
            usage["cost"] = response._hidden_params.get("response_cost") or None  # 0 is its unknown price
        return body


def _import_litellm() -> Any:
    # Otherwise the import downloads a price list and reads any .env file nearby.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    warnings.filterwarnings("ignore", module="pydantic")  # about litellm's own types
    import litellm

    litellm.suppress_debug_info = True
    return litellm
