import asyncio
import os
from dataclasses import dataclass

import pytest

from sopeval.core.tools import ToolSpec
from sopeval.models import remote
from sopeval.models.base import ModelSettings
from sopeval.models.registry import make_model

KEY = "sk-made/up+key-0123456789"
TOOL = ToolSpec(name="f", description="A tool.", parameters={"type": "object", "properties": {}})
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]


@pytest.fixture(autouse=True)
def quick_and_sealed(monkeypatch):
    """Backoff takes no time, and no real credentials are found or looked for."""
    monkeypatch.setattr(remote, "FIRST_WAIT_S", 0.001)
    for name in list(os.environ):
        if name.startswith(("AWS_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", "aws-config")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "aws-credentials")
    monkeypatch.setenv("MY_KEY", KEY)


@dataclass
class Route:
    """One way to a server: `openai`, or litellm's route of that name, which an argument of its own forces."""

    name: str

    def settings(self, server, **more):
        if self.name == "openai":
            return ModelSettings(name="m", base_url=server.url, api_key_env="MY_KEY", **more)
        extra = {"api_base": server.url, "drop_params": False} | more.pop("extra", {})
        return ModelSettings(
            name=f"{self.name.removeprefix('litellm-')}/m", api_key_env="MY_KEY", extra=extra, **more
        )

    def talk(self, server, turns=1, sampling=None, **more):
        return talk(self.settings(server, **more), turns, sampling)


def talk(settings, turns=1, sampling=None, opening=OPENING, tools=(TOOL,)):
    """Hold a conversation as the agent loop does, and return the replies."""

    async def converse():
        model, messages, replies = make_model(settings), list(opening), []
        try:
            for _ in range(turns):
                replies.append(reply := await model.complete(messages, tools, sampling))
                results = [{"role": "tool", "tool_call_id": c.id, "content": "1"} for c in reply.calls]
                messages += [reply.message, *(results or [{"role": "user", "content": "Go on."}])]
        finally:
            await model.close()
        return replies

    return asyncio.run(converse())


# litellm has two HTTP stacks: the `openai` library, and its own, which most providers use.
@pytest.fixture(params=["openai", "litellm-openai", "litellm-openrouter"])
def route(request):
    return Route(request.param)
