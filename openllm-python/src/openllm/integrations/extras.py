"""The error for a framework that is not installed."""

from openllm_core.exceptions import MissingDependencyError


def missing(distribution: str) -> MissingDependencyError:
    # Not `pip install openllm[...]`: on PyPI that name is another project's.
    return MissingDependencyError(f"This needs {distribution}: run `pip install {distribution}`.")
