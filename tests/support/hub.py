"""A small Hugging Face Hub on loopback, which can be gated, refuse, stall, cut a download or damage one."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>.+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_LARGE = (".safetensors", ".bin", ".gguf")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repo, revision) -> (sha, {name: bytes})
        self.tokens = {}  # gated repo -> the token that opens it
        self.requests = []  # paths
        self.downloads = []  # (name, first byte)
        self.cut_at = None  # no byte of a large file from this offset on is sent
        self.max_bytes_per_reply = None
        self.hold_at_cut = False  # at the cut, hang and do not close
        self.stalled = False
        self.damaging = False
        self.ignores_ranges = False
        self.claimed_size = None
        self.refusals = []  # (method, the end of a path, status, headers), each for one request
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repo, files, revision="main"):
        sha = hashlib.sha1(repr((repo, sorted(files.items()))).encode()).hexdigest()
        self.commits[repo, revision] = self.commits[repo, sha] = (sha, files)
        return sha

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.stalled:
            hub.closing.wait()
            return
        for refusal in hub.refusals:
            if refusal[0] == self.command and path.endswith(refusal[1]):
                hub.refusals.remove(refusal)
                self._reply(*refusal[2:])
                return
        match = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        key = match and (match["repo"], match["revision"] or "main")
        if not key or key[0] not in {repo for repo, _ in hub.commits}:
            self._reply(401, {"X-Error-Message": "Invalid username or password."})
        elif key not in hub.commits:
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif match.re is _INFO:
            sha, files = hub.commits[key]
            info = {"id": key[0], "sha": sha, "siblings": [{"rfilename": name} for name in files]}
            self._reply(200, {}, json.dumps(info).encode())
        elif key[0] in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[key[0]]}":
            self._reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(*hub.commits[key], match["name"])

    do_HEAD = do_GET

    def _send_file(self, sha, files, name):
        hub, data, is_large = self.server, files[name], name.endswith(_LARGE)
        etag = (hashlib.sha256 if is_large else hashlib.sha1)(data).hexdigest()
        wanted = None if hub.ignores_ranges else re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(wanted[1]) if wanted else 0
        size = (is_large and hub.claimed_size) or len(data)
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": sha, "Content-Length": size - start}
        if self.command == "GET":
            hub.downloads.append((name, start))
        if is_large:
            data = (data[::-1] if hub.damaging else data)[start : hub.cut_at][: hub.max_bytes_per_reply]
        self._reply(206 if wanted else 200, headers, data)
        if is_large and hub.hold_at_cut and self.command == "GET":
            hub.closing.wait()

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
