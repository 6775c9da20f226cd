"""The error for a framework that is not installed."""

from openllm_core.exceptions import MissingDependencyError
from openllm_core.imports import pip_install


def missing(distribution: str) -> MissingDependencyError:
    # Not `pip install openllm[...]`: on PyPI that name is another project's.
    return MissingDependencyError(f"This needs {distribution}: run `{pip_install(distribution)}`.")
