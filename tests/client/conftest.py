from contextlib import ExitStack
from functools import partial

import pytest

from openllm_client import AsyncHTTPClient, HTTPClient
from openllm_client.http_transport import AsyncHTTPTransport, BlockingHTTPTransport
from tests.support.clients import open_client
from tests.support.grpc_server import grpc_server
from tests.support.server import server

__all__ = ["grpc_server", "server"]


@pytest.fixture(params=[HTTPClient, AsyncHTTPClient])
def connect(request):
    """Makes an HTTP client of each kind in turn."""
    with ExitStack() as stack:
        yield partial(open_client, stack, request.param)


@pytest.fixture
def sleeps(monkeypatch):
    """The waits between attempts, recorded and not waited."""
    recorded = []

    async def record(self, seconds):
        recorded.append(seconds)

    for transport in (AsyncHTTPTransport, BlockingHTTPTransport):
        monkeypatch.setattr(transport, "sleep", record)
    return recorded
