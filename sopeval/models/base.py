"""What the agent loop needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from sopeval.records import Message, Usage
from sopeval.tools.tool import ToolSpec
from sopeval.values import Json

REFERENCE = "reference"
LOCAL_PREFIX = "local/"
DEFAULT_MODEL = f"{LOCAL_PREFIX}ibm-granite/granite-4.0-350m"


class ModelSettings(BaseModel, frozen=True, extra="forbid"):
    name: str = Field(min_length=1)
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: float | None = Field(default=0.0, ge=0)
    """None leaves it to the provider."""
    max_tokens: int = Field(default=4096, gt=0)
    request_timeout: float = Field(default=300.0, gt=0)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Json] | None
    """None if what the model wrote is not a JSON object."""


@dataclass(frozen=True)
class Reply:
    message: Message
    """The assistant message, fit to be sent back in the next request."""
    text: str
    calls: list[Call]
    usage: Usage
    truncated: bool = False
    cost_usd: float | None = None
    waited_s: float = 0.0
    """Time lost to queues and failed attempts, which is no part of a trial's latency."""
    oddities: list[str] = field(default_factory=list)
    """Names of what was unusual in the reply, counted in the trial's record."""


class ContextOverflow(Exception):
    """The conversation no longer fits. This is the model's outcome, not an error."""


class ModelError(Exception):
    """No reply could be had. The trial is an `error`, to be tried again on resume."""


class ModelUnusable(ModelError):
    """No request can succeed until the user acts, as the message tells them to."""


class Model:
    scripted = False
    """Whether this is a test instrument, whose figures must never pass for a model's."""
    most_at_once: int | None = None

    async def start(self) -> None:
        """Get ready, or raise ModelUnusable quickly."""

    async def complete(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Reply:
        raise NotImplementedError

    async def close(self) -> None:
        """Release connections and memory."""
