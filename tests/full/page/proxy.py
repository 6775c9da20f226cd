"""A reverse proxy that serves a server under a path prefix, and strips the prefix."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PREFIX = "/team/llm"


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = self.server.upstream + self.path.removeprefix(PREFIX)
        headers = {"Accept": self.headers.get("Accept", "*/*")}
        try:
            reply = httpx.request(self.command, url, content=body, headers=headers, timeout=600, trust_env=False)
        except httpx.ConnectError:
            return self.send_error(502)
        self.send_response_only(reply.status_code)
        for name, value in reply.headers.items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(reply.content)

    do_POST = do_GET


@contextlib.contextmanager
def proxy_to(upstream):
    """Yields the address under which `upstream` appears."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.upstream = upstream
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{PREFIX}/"
        finally:
            server.shutdown()
