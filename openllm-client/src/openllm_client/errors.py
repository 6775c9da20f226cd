"""The failures that only a remote caller can meet. All others are core's errors, with the server's message."""

from openllm_core.exceptions import OpenLLMException


class AuthenticationError(OpenLLMException):
    """The server wants an API key, or another one."""


class ServerConnectionError(OpenLLMException, ConnectionError):
    """The server could not be reached, or the connection broke."""


class ServerTimeoutError(OpenLLMException, TimeoutError):
    """The client's timeout passed, or the server's."""
