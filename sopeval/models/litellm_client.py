"""The client for any provider that litellm knows, named as `provider/name`."""

import contextlib
import io
import json
import logging
import os
import warnings
from typing import Any

from sopeval.core.errors import UsageError
from sopeval.core.values import Json
from sopeval.models.base import ModelSettings, Prices
from sopeval.models.chat_completions import Request
from sopeval.models.errors import RequestFailed
from sopeval.models.remote import RemoteModel, Response
from sopeval.models.secrets import read_key

# These also take a profile, a role or a login, which only a request can check.
_OTHER_CREDENTIALS = ("bedrock", "sagemaker", "vertex_ai", "azure", "databricks", "watsonx")
_NO_REPLY = ("Connect", "Timeout", "ReadError", "ProtocolError", "Disconnected", "PayloadError", "JSONDecode")


class ProviderModel(RemoteModel):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._litellm = _import_litellm()
        provider = settings.name.partition("/")[0]
        if provider not in self._litellm.provider_list:
            raise UsageError(
                f"Unknown model {settings.name!r}: litellm has no provider {provider!r}. "
                "Use provider/name, local/<hub id or folder>, or add --base-url."
            )
        self._key = read_key(settings.api_key_env, required=True) if settings.api_key_env else None
        if self._key is None and not provider.startswith(_OTHER_CREDENTIALS):
            with contextlib.redirect_stdout(io.StringIO()):
                missing = self._litellm.validate_environment(settings.name)["missing_keys"]
            if keys := [name for name in missing if name.endswith(("_KEY", "_TOKEN"))]:
                raise UsageError(f"{settings.name} needs a key that is missing. Export {' and '.join(keys)}.")
        self.list_prices = list_prices(settings.name)

    async def send(self, request: Request) -> Response:
        seen = _WireLog()
        try:
            response = await self._litellm.acompletion(
                # A copy, as some routes edit messages and schemas in place.
                **json.loads(json.dumps(request)),
                api_key=self._key,
                timeout=self.settings.request_timeout + 1,  # RemoteModel's own limit comes first
                max_retries=0,
                logger_fn=seen.note,
            )
        except Exception as error:  # litellm's errors share no base class
            if seen.completion is None:
                raise _failure(error) from None
            return Response(seen.completion)  # we may be able to read what litellm could not
        dropped = "temperature" in request and seen.lacks_temperature
        return Response(
            seen.completion or json.dumps(response.model_dump(), default=str),
            response._hidden_params.get("response_cost") or None,  # 0 is its unknown price
            ["dropped_temperature"] if dropped else [],
        )


class _WireLog:
    """Records the raw request and reply, since litellm's parsing hides what was wrong with them."""

    def __init__(self) -> None:
        self.completion: str | None = None
        """The reply, if the provider speaks the chat-completions format."""
        self.lacks_temperature = False

    def note(self, details: dict[str, Json]) -> None:
        stage = details.get("log_event_type")
        if stage == "pre_api_call":
            sent = (details.get("additional_args") or {}).get("complete_input_dict")
            self.lacks_temperature = isinstance(sent, dict) and _lacks_temperature(sent)
        elif stage == "post_api_call" and isinstance(raw := details.get("original_response"), str):
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(body := json.loads(raw), dict) and "choices" in body:
                    self.completion = raw


def _lacks_temperature(sent: dict[str, Json]) -> bool:
    parts = [sent, *(part for part in sent.values() if isinstance(part, dict))]
    return "messages" in sent and not any("temperature" in part for part in parts)


def _failure(error: Exception) -> RequestFailed:
    """Return the provider's own status and message. litellm guesses another status from some messages."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for cause in reversed(chain):
        if type(cause).__name__.endswith("HTTPStatusError"):
            response = cause.response  # type: ignore[attr-defined]
            return RequestFailed(response.status_code, response.text or str(error), response.headers)
    if any(word in type(cause).__name__ for cause in chain[1:] for word in _NO_REPLY):
        return RequestFailed(None, str(chain[-1]) or "the connection failed")
    # The deepest status is the one nearest the provider.
    codes = [getattr(cause, "status_code", None) for cause in chain]
    statuses = [code for code in codes if isinstance(code, int) and code >= 400]
    headers = getattr(error, "litellm_response_headers", None)
    return RequestFailed(statuses[-1] if statuses else None, str(error), headers)


def list_prices(name: str) -> Prices | None:
    """Return a model's prices from litellm's bundled list. Its `get_model_info` would use the network."""
    table = _import_litellm().model_cost
    provider, _, bare = name.partition("/")
    entry = table.get(name)
    if entry is None:
        entry = table.get(bare.removeprefix("converse/"), {})
        if not entry.get("litellm_provider", "").startswith(provider):
            return None
    names = {
        "input": "input_cost_per_token",
        "output": "output_cost_per_token",
        "cached_input": "cache_read_input_token_cost",
        "cache_write": "cache_creation_input_token_cost",
    }
    listed = {ours: round(entry[theirs] * 1e6, 9) for ours, theirs in names.items() if entry.get(theirs)}
    return Prices(**listed) if {"input", "output"} <= listed.keys() else None


def _import_litellm() -> Any:
    # Otherwise litellm downloads lists of prices and headers, and reads any .env file nearby.
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    warnings.filterwarnings("ignore", module="pydantic")  # about litellm's own types
    import litellm

    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").disabled = True  # it logs a provider's error as it came, key and all
    return litellm
