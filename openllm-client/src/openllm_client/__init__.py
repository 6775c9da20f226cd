"""Clients for an OpenLLM server."""

from openllm_client.errors import AuthenticationError, ServerConnectionError, ServerTimeoutError
from openllm_client.http_clients import AsyncHTTPClient, HTTPClient

__all__ = ["AsyncHTTPClient", "AuthenticationError", "HTTPClient", "ServerConnectionError", "ServerTimeoutError"]
