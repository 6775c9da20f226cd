"""What every request passes before any route, BentoML's own included: the log, `Host`, CORS and the API key.

All of it is plain ASGI, which adds next to nothing to an event and does not hide a hang-up.
"""

from collections.abc import Mapping, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from openllm.server.access import AccessLog, record_of
from openllm.server.addresses import host_name
from openllm.server.errors import Failure, no_such_route
from openllm.server.hosts import AllowedHosts
from openllm.server.http.body import BODY_METHODS
from openllm.server.http.route import Route, error_style
from openllm.server.keys import ApiKeys, wrong_key
from openllm.settings import ServerSettings


class Gate:
    def __init__(self, app: ASGIApp, *, settings: ServerSettings, routes: Sequence[Route]) -> None:
        self._app = app
        self._routes = routes
        self._patterns = {route.path: compile_path(route.path)[0] for route in routes}
        self._public_paths = {route.path for route in routes if route.public}
        self._public_paths.update(path for route in routes for path in route.public_paths)
        self._keys = ApiKeys(settings.api_key)
        self._cors = settings.cors
        self._hosts = AllowedHosts(settings)
        self._after_cors: ASGIApp = self._check_key
        if settings.cors:
            self._after_cors = CORSMiddleware(
                self._check_key,
                allow_origins=["*"],
                allow_methods=["GET", *BODY_METHODS],
                allow_headers=["*"],
                expose_headers=["X-Request-ID", "Retry-After"],
            )
        self._entrance = AccessLog(self._check_source, self._route_name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._entrance(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await self._app(scope, receive, send)

    async def _check_source(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if failure := self._hosts.refusal(headers.get(b"host", b"localhost").decode("latin-1")):
            await self._refuse(failure, scope, receive, send)
        # A form post needs no preflight, so without this any page could set the model to work.
        elif not self._cors and scope["method"] in BODY_METHODS and self._is_from_another_origin(headers):
            message = "Pages of other origins may not call this server: start it with --cors to allow them."
            await self._refuse(Failure(403, "origin_not_allowed", message), scope, receive, send)
        else:
            await self._after_cors(scope, receive, send)

    def _is_from_another_origin(self, headers: Mapping[bytes, bytes]) -> bool:
        if b"sec-fetch-site" in headers or b"origin" not in headers:
            return headers.get(b"sec-fetch-site") in _OTHER_SITES
        # Browsers send that header only to https and localhost: not to a LAN's address, nor to http://0.0.0.0.
        origin = headers[b"origin"].decode("latin-1").partition("://")[2].lower()
        host = headers.get(b"host", b"").decode("latin-1").lower()
        # A reverse proxy may pass on its own Host, or the page's without the port.
        is_proxied = host_name(origin) in self._hosts.names and (
            host_name(host) != host_name(origin) or ":" not in host
        )
        return origin != host and not is_proxied

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        path = scope["path"].removeprefix(scope.get("root_path", ""))  # What the router sees, under a path prefix.
        offered = headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")
        if caller := self._keys.identify(*offered):
            record_of(scope).caller = caller
        if path not in self._public_paths and not caller:
            await self._refuse(wrong_key(), scope, receive, send)
        # Starlette's patterns overlook a line break at a path's end, and with one elsewhere no mount matches.
        elif "\n" in path:
            await self._refuse(no_such_route(scope["method"], scope["path"]), scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _refuse(self, failure: Failure, scope: Scope, receive: Receive, send: Send) -> None:
        record_of(scope).failure = failure
        await error_style(self._routes, scope["path"]).response(failure)(scope, receive, send)

    def _route_name(self, path: str) -> str:
        """A label that a client cannot multiply."""
        return next((name for name, pattern in self._patterns.items() if pattern.fullmatch(path)), "other")


_OTHER_SITES = (b"cross-site", b"same-site")
