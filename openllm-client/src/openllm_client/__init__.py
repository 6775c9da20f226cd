"""Clients for an OpenLLM server."""

from openllm_client.clients import AsyncGrpcClient, AsyncHTTPClient, GrpcClient, HTTPClient
from openllm_client.errors import AuthenticationError, ServerConnectionError, ServerTimeoutError

__all__ = [
    "AsyncGrpcClient",
    "AsyncHTTPClient",
    "AuthenticationError",
    "GrpcClient",
    "HTTPClient",
    "ServerConnectionError",
    "ServerTimeoutError",
]
