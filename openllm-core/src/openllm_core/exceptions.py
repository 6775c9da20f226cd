"""One tree of errors for the library, the server and the clients.

A message is one line that gives the cause and, where there is one, the cure.
"""


class OpenLLMException(Exception):
    """The root of every error that OpenLLM raises on purpose."""


class ValidationError(OpenLLMException, ValueError):
    """A value is not acceptable. `param` names the field at fault, where one is."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(ValidationError):
    """The input, with the tokens asked for, is longer than the model takes."""


class UnsupportedError(ValidationError):
    """A valid option or model that this backend or runner cannot honour."""


class NotFoundError(OpenLLMException, LookupError):
    """No model, adapter, family or backend goes by that name."""


class OverloadedError(OpenLLMException):
    """The queue is full. The same request may succeed later."""


class ModelLoadError(OpenLLMException):
    """A model could not be downloaded, stored or loaded."""


class GenerationError(OpenLLMException):
    """A request failed after it was accepted."""


class MissingDependencyError(OpenLLMException, ImportError):
    """An optional package is needed. The message holds the install command."""


class GpuNotAvailableError(OpenLLMException):
    """A GPU is needed and none is visible."""


class ForbiddenAttributeError(OpenLLMException, AttributeError):
    """A read-only attribute was assigned."""
