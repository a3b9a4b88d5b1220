"""A loopback endpoint that plays a model which follows the SOP. The other scripts start it."""

import argparse
import asyncio
import json
import random
import socket
import time
import zlib

from aiohttp import web
from pydantic_core import from_json, to_json

from sopeval.core.records import SUBMIT_ANSWER
from sopeval.core.tools import ToolSpec
from sopeval.domain.loader import load_domains
from sopeval.models import remote
from sopeval.runner.reference_agent import ReferenceModel, sop_named

USAGE = {"prompt_tokens": 1000, "completion_tokens": 30, "total_tokens": 1030}
STALL_SECONDS = 10


def calling(name, arguments):
    call = {
        "id": "call00000",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class Endpoint:
    def __init__(self, options):
        self.options = options
        self.model = ReferenceModel(load_domains(["all"]))
        self.chance = random.Random(0)
        self.replies = {}  # by the state of the conversation, so that the client is the bottleneck
        self.served = self.failed = 0
        self.waits = []

    async def complete(self, request):
        body = from_json(await request.read())
        if self.chance.random() < self.options.fail:
            self.failed += 1
            return await self.fail(request)
        reply = self.reply(body)
        if self.options.delay:
            began = time.monotonic()
            await asyncio.sleep(self.options.delay)
            if len(body["tools"]) > 1:
                self.waits.append(began)
        self.served += 1
        return web.Response(body=reply, content_type="application/json")

    async def fail(self, request):
        kind = self.chance.choice([429, 500, 503, "reset", "stall", "broken"])
        if kind == "broken":
            return web.Response(body=b'{"choices": [{"mess', content_type="application/json")
        if kind == "stall":
            await asyncio.sleep(STALL_SECONDS)
        if kind in ("reset", "stall"):
            if request.transport:
                request.transport.abort()
            return web.Response()
        headers = {"Retry-After": "1"} if kind == 429 else {}
        return web.json_response({"error": {"message": "try later"}}, status=kind, headers=headers)

    def reply(self, body):
        messages = body["messages"]
        key = hash((messages[0]["content"], messages[1]["content"], len(messages)))
        if key not in self.replies:
            choice = {"index": 0, "message": self.message(body), "finish_reason": "tool_calls"}
            completion = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "usage": USAGE}
            self.replies[key] = to_json(completion | {"choices": [choice]})
        return self.replies[key]

    def message(self, body):
        tools = [ToolSpec(**tool["function"]) for tool in body["tools"]]
        if tools[0].name == remote.TOOL:
            return calling(remote.TOOL, {"word": "ready"})
        guesses = (
            self.options.guess
            or zlib.crc32(body["messages"][1]["content"].encode()) % 100 < self.options.sloppy
        )
        if guesses and len(body["messages"]) > 2:
            fields = next(tool for tool in tools if tool.name == SUBMIT_ANSWER).parameters["properties"]
            return calling(SUBMIT_ANSWER, {name: kind.get("enum", ["0"])[0] for name, kind in fields.items()})
        return self.model.for_domain(sop_named(body["messages"])).next_message(body["messages"], tools)

    async def counts(self, _):
        """What was served since the last time of asking."""
        counts = {"served": self.served, "failed": self.failed, "waits": self.waits}
        self.served, self.failed, self.waits = 0, 0, []
        return web.json_response(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0, help="seconds that a reply takes")
    parser.add_argument("--fail", type=float, default=0, help="share of requests that fail")
    parser.add_argument("--guess", action="store_true", help="answer after one tool call")
    parser.add_argument("--sloppy", type=int, default=0, help="do that in this percentage of trials")
    endpoint = Endpoint(parser.parse_args())
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", endpoint.complete), web.get("/counts", endpoint.counts)])
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, backlog=2048, access_log=None, print=None)


if __name__ == "__main__":
    main()
