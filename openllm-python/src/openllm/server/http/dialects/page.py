"""The chat page. It is static files, which hold nothing of the model's, so they need no API key."""

from pathlib import Path

from starlette.responses import PlainTextResponse, RedirectResponse, Response

from openllm.server.errors import Failure
from openllm.server.exchange import Exchange
from openllm.server.http.body import Body
from openllm.server.http.dialects.system import ready
from openllm.server.http.route import GET, Route

_FOLDER = Path(__file__).parents[1] / "chat_page"
# Not from `mimetypes`, which believes a Windows registry that calls scripts plain text.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",  # Only the page's own scripts can make such an address, for a file that the user gave.
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser itself refuses to parse a string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # With no-referrer, a browser may send the page's own Origin as null.
    "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new.
}


class AssetPath(Body):
    file: str


class Visitor(Body):
    accept: str = ""


async def index(exchange: Exchange, body: Visitor) -> Response:
    """Lead a browser to the chat page. For a program it is a health check, in the words of Ollama's."""
    headers = {"Vary": "Accept"}
    if "text/html" in body.accept:
        return RedirectResponse("chat", headers=headers)  # Relative, so that it keeps a proxy's path prefix.
    await ready(exchange, None)
    return PlainTextResponse("Ollama is running", headers=headers)


async def page(exchange: Exchange, body: None) -> Response:
    """The chat page."""
    return Response((_FOLDER / "index.html").read_bytes(), headers=_HEADERS, media_type="text/html")


async def asset(exchange: Exchange, body: AssetPath) -> Response:
    """One of the chat page's scripts, styles and images."""
    if not body.file:
        return RedirectResponse("../chat")
    if (path := _ASSETS.get(body.file)) is None:
        raise Failure(404, "unknown_route", f"The chat page has no file {body.file[:200]!r}.")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


ROUTES = (
    Route("/", index, GET, body=Visitor, headers=("accept",), reply=str, public=True),
    Route("/chat", page, GET, public=True),
    Route("/chat/{file:path}", asset, GET, body=AssetPath, public_paths=tuple(f"/chat/{n}" for n in ("", *_ASSETS))),
)
