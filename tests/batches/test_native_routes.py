"""Providers with a format of their own, which litellm translates."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sopeval.domain.loader import load_domains
from sopeval.models.base import ModelSettings, ModelUnusable
from tests.batches.conftest import talk
from tests.support.endpoint import Http, in_turn, say

GLM = ModelSettings(name="bedrock/zai.glm-5")


def converse(*content, **usage):
    counts = {"inputTokens": 20, "outputTokens": 10, "totalTokens": 30} | usage
    message = {"role": "assistant", "content": list(content)}
    return Http(200, {"output": {"message": message}, "stopReason": "tool_use", "usage": counts})


@pytest.fixture
def bedrock(endpoint, monkeypatch):
    """The credentials are a default profile, which no environment variable shows."""

    def start(*replies):
        server = endpoint(in_turn(*replies))
        Path("aws-credentials").write_text(
            "[default]\naws_access_key_id=MADEUP\naws_secret_access_key=madeup\n"
        )
        monkeypatch.setenv("AWS_REGION_NAME", "us-east-1")
        monkeypatch.setenv("AWS_BEDROCK_RUNTIME_ENDPOINT", server.url.removesuffix("/v1"))
        return server

    return start


def test_bedrock_gets_a_history_that_it_accepts(bedrock):
    thought = {"reasoningContent": {"reasoningText": {"text": "hm"}}}
    use = {"toolUse": {"toolUseId": "t1", "name": "check id", "input": {}}}
    server = bedrock(converse(thought, {"text": " "}, use, cacheReadInputTokens=80))
    reply, _ = talk(GLM, turns=2)
    assert "MADEUP" in server.headers[0]["Authorization"]
    assert (reply.usage.input_tokens, reply.usage.cached_tokens) == (100, 80)
    assert reply.cost_usd == pytest.approx((100 * 1.0 + 10 * 3.2) / 1e6)
    assert server.requests[1]["messages"][1]["content"] == [
        {"text": "hm"},  # how litellm hands back reasoning that has no signature
        {"toolUse": use["toolUse"] | {"name": "check_id"}},
    ]
    assert all(list(request["toolConfig"]) == ["tools"] for request in server.requests)


def test_bedrocks_throttle_is_neither_an_overflow_nor_its_daily_quota(bedrock):
    throttle = Http(429, {"message": "Too many tokens, please wait before trying again."})
    daily = Http(429, {"message": "Too many tokens per day, please wait before trying again."})
    server = bedrock(throttle, converse({"text": "ok"}), daily)
    with pytest.raises(ModelUnusable, match="quota"):
        talk(GLM, turns=2)
    assert len(server.requests) == 3


@pytest.mark.parametrize(("caching", "markers"), [(False, 0), (True, 2)])
def test_prompt_caching_marks_the_opening_and_the_last_message(endpoint, caching, markers):
    usage = {
        "input_tokens": 10,
        "output_tokens": 5,
        "cache_creation_input_tokens": 100,
        "cache_read_input_tokens": 1000,
    }
    content = [{"type": "tool_use", "id": "t1", "name": "f", "input": {}}]
    body = {"id": "m", "model": "c", "role": "assistant", "content": content, "stop_reason": "tool_use"}
    server = endpoint(in_turn(Http(200, body | {"usage": usage})))
    settings = ModelSettings(
        name="anthropic/claude",
        api_key_env="MY_KEY",
        extra={"api_base": server.url},
        prompt_cache=caching,
        prices={"input": 1, "output": 5, "cached_input": 0.1, "cache_write": 1.25},
    )
    assert talk(settings, turns=2)[0].cost_usd == pytest.approx((10 + 25 + 125 + 100) / 1e6)
    assert [json.dumps(request).count("cache_control") for request in server.requests] == [markers] * 2


def test_a_temperature_that_litellm_drops_is_recorded(endpoint):
    server = endpoint(in_turn(say("ok")))
    extra = {"api_base": server.url, "drop_params": True}
    settings = ModelSettings(name="moonshot/kimi-k2.5", api_key_env="MY_KEY", extra=extra)
    assert talk(settings)[0].anomalies == ["dropped_temperature"]
    assert "temperature" not in server.requests[0]


def test_every_schema_sent_is_flat_enough_for_moonshot_and_llama_cpp(endpoint, route):
    def check(schema):
        assert isinstance(schema, dict)
        assert not {"anyOf", "oneOf", "$ref", "pattern"} & set(schema)
        assert isinstance(schema.get("type", ""), str)
        for part in [
            *schema.get("properties", {}).values(),
            *([schema["items"]] if "items" in schema else []),
        ]:
            check(part)

    server = endpoint(in_turn(say("ok")))
    talk(
        route.settings(server),
        tools=[t.spec for domain in load_domains(["all"]) for t in domain.tools.values()],
    )
    for tool in server.requests[0]["tools"]:
        assert tool["function"]["parameters"]["type"] == "object"
        check(tool["function"]["parameters"])


@pytest.mark.slow
def test_importing_litellm_reads_no_env_file_and_opens_no_connection():
    Path(".env").write_text("PLANTED=1")
    code = """
import os, sys
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(3)
sys.addaudithook(refuse)
from sopeval.models.catalog import import_litellm, list_prices
import_litellm()
print(list_prices("bedrock/zai.glm-5").input, list_prices("openai/unheard-of"), os.environ.get("PLANTED"))
"""
    bare = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM")}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=bare) == "1.0 None None\n"
