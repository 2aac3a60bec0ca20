"""A model server on a real loopback socket, whose model and faults the test decides."""

import json
import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.chat_model import END, REPLY_HEADER, chat_vocabulary
from tests.support.fake_wires import (
    KINDS,
    MEDIA_MARKER,
    ROUTES,
    VLLM_TOKEN_ROUTE,
    llamacpp_events,
    read_with_images,
    sglang_events,
    vllm_events,
)

PATIENCE = 20
on_every_kind = pytest.mark.parametrize("kind", KINDS)


@dataclass
class Fault:
    """What goes wrong after so many tokens: "cut", "stall", "garbage", "no finish" or "error". Or at once: "drop",
    or an HTTP status.
    """

    kind: str | int
    after: int = 0
    message: str = "it broke"
    headers: str = ""


class FakeServer:
    def __init__(
        self, kind, root, vocabulary=None, name="fake", context=4096, port=0, host="127.0.0.1", tls=None, sees=False
    ):
        self.kind, self.owner = kind, kind.partition("-")[0]
        self.vocabulary = vocabulary or chat_vocabulary()
        self.cards = [{"id": name, "owned_by": self.owner, "root": root and str(root), "max_model_len": context}]
        self.sees = sees
        self.pages = {}  # by route, what it tells of itself beside the usual or in its place
        self.reset()
        self._http = _Http((host, port), _Handler)
        self._http.fake = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.port = self._http.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._http.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reset(self):
        self.asked, self.faults, self.connections = [], [], 0
        self.statuses = {}  # of the routes that are not to answer as usual
        self.answers = {}  # by route, a function from a request's body to its whole answer, or to a `Fault`
        self.visits = []  # the path of every request
        self.per_event, self.pause, self.is_healthy, self.api_key = 1, 0, True, None
        self.says("Hi there.")

    def encode(self, text):
        return self.vocabulary.tokenizer.encode(text)

    @property
    def last_prompt(self):
        return self.vocabulary.spell(self.asked[-1].prompt)

    def said(self, asked):
        """The bytes of the reply that the request's prompt already holds."""
        prompt = b"".join(self.vocabulary.token_bytes.get(token, b"") for token in asked.prompt)
        _, header, said = prompt.rpartition(REPLY_HEADER.encode())
        return said if header else b""

    def says(self, reply):
        """The model writes this text or these ids, from wherever the prompt has got to, and ends its turn."""
        ids = (self.encode(reply) if isinstance(reply, str) else reply) + self.encode(END)
        self.model = lambda asked: self.rest_of(ids, asked)

    def rest_of(self, ids, asked):
        said, written = self.said(asked), b""
        for position, token in enumerate(ids):
            if written == said:
                return ids[position:]
            written += self.vocabulary.token_bytes.get(token, b"")
            if written != said and written.startswith(said):  # the prompt ends inside this token
                return self.vocabulary.ids_for(written[len(said) :]) + ids[position + 1 :]
            if not said.startswith(written):
                break
        return ids

    def fault_for(self, asked):
        return self.faults.pop(0) if self.faults else None

    def events(self, asked, fault):
        ids, finish = self.model(asked), "stop"
        ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in asked.stop_ids), None)]
        if asked.max_tokens is not None and len(ids) > asked.max_tokens:
            ids, finish = ids[: asked.max_tokens], "length"
        if fault:
            ids, finish = ids[: fault.after], None
        groups = [ids[at : at + self.per_event] for at in range(0, len(ids), self.per_event)]
        if self.owner == "vllm":
            return vllm_events(asked, groups, finish)
        if self.owner == "sglang":
            return sglang_events(asked, groups, finish, is_incremental=self.kind != "sglang")
        return llamacpp_events(asked, ids, finish, self.vocabulary)


class _Http(ThreadingHTTPServer):
    request_queue_size = 256

    def server_activate(self):
        super().server_activate()
        self.connections = set()

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.fake = self.server.fake
        self.server.connections.add(self.connection)
        self.fake.connections += 1
        with suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_GET(self):
        route, card = self.path.partition("?")[0], self.fake.cards[0]
        pages = {
            "/health": {},
            "/ready": {},
            "/v1/models": {"data": self.fake.cards},
            "/model_info": {"tokenizer_path": card["root"], "has_image_understanding": self.fake.sees},
            "/props": {
                "default_generation_settings": {"n_ctx": card["max_model_len"]},
                "modalities": {"vision": self.fake.sees},
                "media_marker": MEDIA_MARKER,
            },
        } | self.fake.pages
        if self._is_admitted():
            page = pages.get(route)
            self._answer(404 if page is None else 200, page or {})

    def do_POST(self):
        fake, body = self.fake, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self._is_admitted():
            return
        answer = self.path in fake.answers and fake.answers[self.path](body)
        if isinstance(answer, Fault):
            self._answer(answer.kind, {"error": {"message": answer.message}})
        elif answer:
            self._answer(200, answer)
        elif self.path in ("/apply-template", "/v1/chat/completions", "/v1/chat/completions/render"):
            self._answer(404, {})
        elif "messages" in body or not body:  # vLLM is being asked whether it takes images
            self._answer(200 if fake.sees and body else 400, {})
        elif self.path == "/tokenize":
            self._answer(200, {"tokens": fake.encode(body.get("prompt") or body["content"])})
        elif self.path.partition("?")[0] in (ROUTES[fake.owner], VLLM_TOKEN_ROUTE):
            fake.asked.append(asked := read_with_images(fake.owner, body, self.headers, fake.encode))
            try:
                self._generate(asked, fake.fault_for(asked))
            except OSError:
                asked.was_abandoned.set()
                raise
        else:
            self._answer(404, {})

    def _is_admitted(self):
        self.fake.visits.append(self.path)
        if status := self.fake.statuses.get(self.path.partition("?")[0]):
            self._wait({"hang": PATIENCE, "slow 503": 0.5}.get(status, 0))
            return self._answer(status if isinstance(status, int) else 503, {})
        if self.fake.api_key and self.headers["authorization"] != f"Bearer {self.fake.api_key}":
            return self._answer(401, {"error": "Unauthorized"})
        return self.fake.is_healthy or self._answer(503, {"error": {"message": "loading"}})

    def _answer(self, status, page, headers=""):
        data = page if isinstance(page, bytes) else json.dumps(page).encode()
        self.wfile.write(f"HTTP/1.1 {status} -\r\n{headers}content-length: {len(data)}\r\n\r\n".encode() + data)

    def _generate(self, asked, fault):
        if fault and fault.kind == "drop":
            raise ConnectionResetError
        if fault and isinstance(fault.kind, int):
            self._answer(fault.kind, {"error": {"message": fault.message}}, fault.headers)
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        if not (fault and fault.kind == "stall" and fault.after == 0):
            for event in self.fake.events(asked, fault):
                self._send(json.dumps(event, ensure_ascii=False))
                asked.events_sent += 1
                self._wait(self.fake.pause)
        match fault and fault.kind:
            case "cut":
                self.close_connection = True
                return
            case "stall":
                self._wait(PATIENCE)
            case "garbage":
                self._send('{"choices": [{"token_i')
            case "error":
                self._send(json.dumps({"error": {"message": fault.message, "code": 500}}))
        if self.fake.owner != "llamacpp":
            self._send("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _send(self, data):
        frame = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(frame), frame))

    def _wait(self, seconds):
        if seconds and select.select([self.connection], [], [], seconds)[0]:
            raise ConnectionResetError


def obedient_reply(asked, free_text):
    """What a server that heeds its constraints might write. One that ignored them would rightly cause a 502."""
    if asked.choices:
        return asked.choices[0]
    return free_text if asked.schema is None else json.dumps(_least_value(asked.schema, asked.schema.get("$defs", {})))


def _least_value(schema, definitions):
    if not isinstance(schema, dict):
        return None
    if "$ref" in schema:
        return _least_value(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _least_value(branches[0], definitions)
    if "const" in schema or schema.get("enum"):
        return schema["const"] if "const" in schema else schema["enum"][0]
    kind = schema.get("type") or "object"
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {
                key: _least_value(schema.get("properties", {}).get(key), definitions)
                for key in schema.get("required", ())
            }
        case "array":
            return [_least_value(schema.get("items"), definitions)] * schema.get("minItems", 0)
        case "number" | "integer":
            return schema.get("minimum", 1)
        case other:
            return {"string": "a", "boolean": True}.get(other)
