"""A real HTTP server that plays a model."""

import json
import socket
import struct
import sys
import threading
import time
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sopeval.core.tools import ToolSpec
from sopeval.domain.loader import load_domains
from sopeval.models import remote
from sopeval.runner.reference_agent import ReferenceModel, sop_named

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


@dataclass
class Http:
    """A reply to send exactly as it is."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


RESET = Http(0, "the connection is reset")
STALL = Http(0, "no reply comes")


def error(status, message="no", headers=None, **more):
    return Http(status, {"error": {"message": message, **more}}, headers or {})


def completion(message, finish_reason="stop", usage=USAGE):
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    body = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
    return Http(200, body | ({"usage": usage} if usage else {}))


def say(text):
    return {"role": "assistant", "content": text}


def call(name, /, arguments=None, **named):
    """An assistant message with one tool call. `arguments` is sent as it is."""
    function = {"name": name, "arguments": json.dumps(named) if arguments is None else arguments}
    return say(None) | {"tool_calls": [{"id": "call00001", "type": "function", "function": function}]}


def script(*replies):
    """Give the nth reply to a conversation's nth turn, and the last one from then on."""

    def respond(request):
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        return replies[min(turn, len(replies) - 1)]

    return respond


def in_turn(*replies):
    """Give the nth reply to the nth request, and the last one from then on. A reply may be a function."""
    waiting = list(replies)

    def respond(request):
        reply = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return reply(request) if callable(reply) else reply

    return respond


@cache
def _reference():
    return ReferenceModel(load_domains(["all"]))


def faithful(request):
    """Follow a built-in SOP, from nothing but the request."""
    tools = [ToolSpec(**tool["function"]) for tool in request.get("tools", [])]
    if [tool.name for tool in tools] == [remote.TOOL]:
        return call(remote.TOOL, word="ready")
    return _reference().for_domain(sop_named(request["messages"])).next_message(request["messages"], tools)


class Endpoint:
    """`respond` takes a request's body and returns an assistant message or an Http."""

    def __init__(self, respond):
        self.requests = []
        self.headers = []
        self.paths = []
        self.times = []
        self._closed = threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                self.reply(Http(404, {"error": "no such route"}))

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                outer.requests.append(request)
                outer.headers.append(self.headers)
                outer.paths.append(self.path)
                outer.times.append(time.monotonic())
                reply = respond(request)
                if reply is STALL:
                    outer._closed.wait(30)
                if reply is STALL or reply is RESET:
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.connection.close()
                    self.close_connection = True
                else:
                    self.reply(reply if isinstance(reply, Http) else completion(reply))

            def reply(self, http):
                body = http.body if isinstance(http.body, bytes) else json.dumps(http.body).encode()
                self.send_response(http.status)
                headers = {"Content-Type": "application/json", "Content-Length": len(body)} | http.headers
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *arguments):
                if not isinstance(sys.exception(), OSError | json.JSONDecodeError):  # a client that went away
                    super().handle_error(*arguments)

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def secure(self, context):
        """Speak HTTPS from now on."""
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = self.url.replace("http:", "https:")

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
