"""Listens, and runs a supervisor until it is stopped. This process only supervises, so it imports nothing heavy."""

import contextlib
import logging
import shlex
import signal
import ssl
import threading
from collections.abc import Callable, Iterator

from openllm.machine.devices import detect_machine
from openllm.server.addresses import is_loopback, listen, url_of
from openllm.server.config import ServiceSettings
from openllm.server.logs import configure_logging
from openllm.server.process.supervisor import Loaded, Supervisor
from openllm.settings import ServerSettings
from openllm_core.exceptions import ValidationError

logger = logging.getLogger("openllm.server")

Welcome = Callable[[Loaded, str, ServerSettings], str]
"""What to print once the server is ready at a URL."""


def serve(settings: ServiceSettings, kind: type[Supervisor] = Supervisor, welcome: Welcome | None = None) -> None:
    server, welcome = settings.server, welcome or _welcome
    configure_logging(debug=server.debug)
    # All that can be known without the model is checked first: loading it may take minutes.
    placements = settings.placements(detect_machine())
    _check_certificate(server)
    with listen(server.host, server.port, server.backlog) as listener:
        if warning := exposure_warning(server):
            logger.warning(warning)
        url = url_of(listener, tls=server.ssl_certfile is not None)
        supervisor = kind(settings, listener, lambda loaded: print(welcome(loaded, url, server), flush=True))
        with _stopped_by_signals(supervisor):
            supervisor.run(placements)


@contextlib.contextmanager
def _stopped_by_signals(supervisor: Supervisor) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread can have signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, lambda *_: supervisor.stop()))
        yield


def exposure_warning(server: ServerSettings) -> str | None:
    if server.api_key or is_loopback(server.host):
        return None
    return f"Listening on {server.host} with no API key: anyone who reaches the port can use the model. Set --api-key."


def _check_certificate(server: ServerSettings) -> None:
    if server.ssl_certfile is None:
        return
    try:
        # The empty password makes an encrypted key an error, and not a prompt in a worker that has no terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(server.ssl_certfile, server.ssl_keyfile, password="")
    except OSError as error:
        files = " and ".join(repr(file) for file in (server.ssl_certfile, server.ssl_keyfile) if file)
        message = f"Cannot use {files} for TLS ({error.strerror}): give a PEM certificate and its unencrypted key."
        raise ValidationError(message, param="ssl_certfile") from None


def _welcome(loaded: Loaded, url: str, server: ServerSettings) -> str:
    if loaded.generates:
        command, route = "query --chat", "chat/completions"
        body = '{"messages": [{"role": "user", "content": "Hello"}]}'
    else:
        command, route, body = "embed", "embeddings", '{"input": "Hello"}'
    key = ' -H "Authorization: Bearer $OPENLLM_API_KEY"' if server.api_key else ""
    page = f"  Chat in a browser: {url}/chat\n" if loaded.generates else ""
    return (
        f"Serving {loaded.model} at {url}\n\n{page}"
        f"  openllm {command} --endpoint {shlex.quote(url)} 'Why is the sky blue?'\n"
        f"  curl {shlex.quote(f'{url}/v1/{route}')}{key} -d {shlex.quote(body)}\n"
        f"  OpenAI clients: base_url={f'{url}/v1'!r}, model={loaded.model!r}\n\n"
        f"{'The commands read the key from OPENLLM_API_KEY. ' if key else ''}Ctrl-C stops the server."
    )
