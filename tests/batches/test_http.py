"""The direct client's proxies, redirects and headers."""

import base64
import os

import pytest

from sopeval.models.base import ModelError, ModelUnusable
from tests.batches.conftest import KEY, Route
from tests.support.endpoint import Http, in_turn, say

DIRECT = Route("openai")


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def servers(endpoint):
    """A model's server, and a proxy that answers by itself."""
    return endpoint(in_turn(say("direct"))), endpoint(in_turn(say("proxied")))


def address(server):
    return server.url.removeprefix("http://").removesuffix("/v1")


@pytest.mark.parametrize(
    ("variable", "scheme", "no_proxy", "answer"),
    [
        ("HTTP_PROXY", "http://", "", "proxied"),
        ("http_proxy", "", "other.example", "proxied"),
        ("ALL_PROXY", "http://", "", "proxied"),
        ("HTTPS_PROXY", "http://", "", "direct"),
        ("HTTP_PROXY", "http://", "localhost, 127.0.0.1", "direct"),
        ("ALL_PROXY", "http://", "127.0.0.0/8", "direct"),
        ("HTTP_PROXY", "http://", "*", "direct"),
    ],
)
def test_the_environment_picks_the_proxy(servers, monkeypatch, variable, scheme, no_proxy, answer):
    server, proxy = servers
    monkeypatch.setenv(variable, scheme + address(proxy))
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert DIRECT.talk(server)[0].text == answer


def test_a_proxys_password_goes_to_the_proxy_and_into_no_error(servers, monkeypatch):
    server, proxy = servers
    monkeypatch.setenv("ALL_PROXY", f"http://me:hunter%402@{address(proxy)}")
    DIRECT.talk(server)
    assert proxy.paths == [f"{server.url}/chat/completions"]
    assert proxy.headers[0]["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:hunter@2").decode()
    assert proxy.headers[0]["Authorization"] == f"Bearer {KEY}"
    server.url = server.url.replace("http:", "https:")  # which needs a tunnel, and this proxy has none
    with pytest.raises((ModelError, ModelUnusable), match="501") as refused:
        DIRECT.talk(server, patience=0.01)
    assert "hunter" not in str(refused.value)


def test_a_redirect_is_followed_and_the_key_stays_with_its_server(endpoint):
    moved = endpoint(in_turn(say("ok")))
    first = endpoint(in_turn(Http(307, {}, {"Location": f"{moved.url}/chat/completions"})))
    assert DIRECT.talk(first)[0].text == "ok"
    assert moved.requests == first.requests
    assert (first.headers[0]["Authorization"], moved.headers[0]["Authorization"]) == (f"Bearer {KEY}", None)


def test_the_headers_that_openais_library_reads_from_the_environment_are_sent(endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: a:b\nAuthorization: Token t")
    server = endpoint(in_turn(say("ok")))
    DIRECT.talk(server)
    names = ["OpenAI-Organization", "OpenAI-Project", "X-Team", "Authorization"]
    sent = map(server.headers[0].get_all, names)
    assert list(sent) == [
        ["org-1"],
        ["proj-1"],
        ["a:b"],
        ["Token t"],
    ]
