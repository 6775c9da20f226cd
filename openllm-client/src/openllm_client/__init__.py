"""Clients for an OpenLLM server."""

from openllm_client.errors import AuthenticationError, ServerConnectionError, ServerTimeoutError
from openllm_client.grpc_clients import AsyncGrpcClient, GrpcClient
from openllm_client.http_clients import AsyncHTTPClient, HTTPClient

__all__ = [
    "AsyncGrpcClient",
    "AsyncHTTPClient",
    "AuthenticationError",
    "GrpcClient",
    "HTTPClient",
    "ServerConnectionError",
    "ServerTimeoutError",
]
