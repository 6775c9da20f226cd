"""A loopback HTTP server that misbehaves to order, for what a real server cannot be made to do."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: object


@dataclass
class Script:
    """Each request takes the next of `replies`, a function of the handler; the last one repeats."""

    replies: list
    address: str = ""
    requests: list = field(default_factory=list)
    hung_up: threading.Event = field(default_factory=threading.Event)


def reply(body, status=200, headers=()):
    def send(handler):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        handler.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(content)

    return send


def error(status, message="no", headers=(), **fields):
    return reply(
        {"error": {"message": message, "type": "error", "param": None, "code": None, **fields}}, status, headers
    )


def stream(pieces, then=None):
    """Send each piece as an HTTP chunk of its own. `then` takes the place of a clean end."""

    def send(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.send_header("Transfer-Encoding", "chunked")
        handler.end_headers()
        for piece in pieces:
            handler.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if then:
            then(handler)
        else:
            handler.wfile.write(b"0\r\n\r\n")

    return send


def drop(handler):
    handler.close_connection = True


def stall(handler):
    """Send nothing more, until the client hangs up."""
    with suppress(ConnectionError):
        handler.rfile.read()
    handler.server.script.hung_up.set()
    drop(handler)


def generation(text, finished=True):
    """The native reply, or one event of the native stream."""
    chunk = {
        "index": 0,
        "text": text,
        "token_ids": [7],
        "cumulative_logprob": 0.0,
        "logprobs": None,
        "finish_reason": "stop" if finished else None,
    }
    return {
        "prompt": "p",
        "finished": finished,
        "outputs": [chunk],
        "prompt_token_ids": [1],
        "prompt_logprobs": None,
        "request_id": "r",
    }


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


DONE = b"data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        script = self.server.script
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        script.requests.append(Received(self.command, self.path, headers, json.loads(content or "null")))
        script.replies[min(len(script.requests), len(script.replies)) - 1](self)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        self.script.hung_up.set()


@contextmanager
def scripted(*replies, port=0, tls=None):
    with _Server(("127.0.0.1", port), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.script = Script(list(replies), f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.script
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def closed_port():
    """A loopback port that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
