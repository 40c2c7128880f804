"""An OpenAI-compatible server on loopback, whose replies are scripted. No model is behind it."""

import json
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stitch_agents.llm.choice import ROLES, Endpoint, Models

KEY = "sk-scripted-0123456789"
_OTHERS = ("judge", "embeddings")


@dataclass
class Failure:
    status: int
    message: str = "scripted failure"
    headers: dict = field(default_factory=dict)
    code: str | None = None


@dataclass
class Streamed:
    """`content` may be None. Without `finish`, the connection just closes."""

    content: str | None
    finish: str | None = "stop"
    reasoning: str = ""
    usage: bool = True
    prompt_tokens: int = 100


@dataclass
class Whole:
    """One JSON body, whether or not a stream was asked for."""

    content: str


@dataclass
class Raw:
    body: str


class Stall:
    """Sends comments, and never a token."""


def plan(*tasks):
    """Each task is a list of targets."""
    return {"tasks": [{"title": f"Tune {t[0]}", "steps": t, "technique": "tiling"} for t in tasks]}


def advice(route, text="Do it better."):
    return {"diagnosis": "Scripted.", "advice": text, "route": route}


def cuda(code):
    return f"Here it is.\n```cuda\n{code.strip()}\n```\n"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _begin(self, status, kind, headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def _json(self, body, status=200, headers=()):
        self._begin(status, "application/json", headers)
        self.wfile.write(json.dumps(body).encode())

    def _stream(self, reply, counts):
        self._begin(200, "text/event-stream")
        text = reply.content or ""
        deltas = [{"role": "assistant", "content": None}, {"reasoning_content": reply.reasoning}]
        deltas += [{"content": text[at : at + 200]} for at in range(0, len(text), 200)]
        chunks = [{"choices": []}, *({"choices": [{"index": 0, "delta": d}]} for d in deltas)]
        if reply.finish:
            chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish}]})
            chunks += [{"choices": [], "usage": counts}] * reply.usage
        for chunk in chunks:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n" * bool(reply.finish))

    def _answer(self, request):
        script = self.server.script
        reply = script.next_for(request, self.path, self.headers)
        counts = {"prompt_tokens": 100, "completion_tokens": 10}
        if isinstance(reply, Failure):
            error = {"message": reply.message, "code": reply.code}
            self._json({"error": error}, reply.status, reply.headers)
        elif isinstance(reply, list):
            self._json({"data": [{"index": n, "embedding": v} for n, v in enumerate(reply)]})
        elif isinstance(reply, Raw):
            self._begin(200, "text/event-stream")
            self.wfile.write(reply.body.encode())
        elif reply is Stall:
            self._begin(200, "text/event-stream")
            try:
                while not script.closed.wait(0.05):
                    self.wfile.write(b": still here\n\n")
            except ConnectionError:
                script.hung_up.set()

        elif isinstance(reply, Whole) or not request.get("stream"):
            choice = {"index": 0, "message": {"content": reply.content}, "finish_reason": "stop"}
            self._json({"choices": [choice], "usage": counts})
        else:
            self._stream(reply, counts | {"prompt_tokens": reply.prompt_tokens})

    def do_POST(self):
        with suppress(ConnectionError):
            self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))


class ScriptedServer:
    """Each role gets its replies in turn: text, JSON, a class above, or a function of the request.

    A role that has none left gets a 401, which ends a run.
    """

    def __init__(self, **replies):
        self.replies = {role: deque(replies.get(role, ())) for role in (*ROLES, *_OTHERS)}
        self.requests = {role: [] for role in self.replies}
        self.closed, self.hung_up = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.script = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def next_for(self, request, path, headers):
        role = "embeddings"
        if not path.endswith(role):
            named = re.match(r"You are the (\w+)", request["messages"][0]["content"])
            role = named[1].lower() if named else "coder"
        sent = {"authorization": headers["Authorization"], "api-key": headers["api-key"]}
        sent["path"] = path
        self.requests[role].append(request | sent)
        if not self.replies[role]:
            return Failure(401, f"the script has no more replies for the {role}")
        reply = self.replies[role].popleft()
        reply = reply(request) if callable(reply) and reply is not Stall else reply
        reply = json.dumps(reply) if isinstance(reply, dict) else reply
        return Streamed(reply) if isinstance(reply, str) else reply

    def prompts(self, role):
        return [request["messages"][-1]["content"] for request in self.requests[role]]

    def endpoint(self, **settings):
        return Endpoint(self.url, KEY, **settings)

    def models(self, **settings):
        return Models(self.endpoint(**settings), {role: f"scripted-{role}" for role in ROLES})

    @property
    def environment(self):
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": KEY, "STITCH_MODEL": "scripted"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()
