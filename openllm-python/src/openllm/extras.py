"""How to install an extra. The cure is never `openllm[extra]`, which on PyPI is another project's."""

from importlib.metadata import requires

from packaging.requirements import Requirement

from openllm_core.imports import pip_install


def requirements_of(extra: str) -> list[str]:
    """What the extra adds, as this installation's metadata says."""
    declared = [Requirement(line) for line in requires("openllm") or ()]
    return [
        str(requirement).partition(";")[0]
        for requirement in declared
        if (marker := requirement.marker) and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""})
    ]


def install_command(extra: str) -> str:
    return pip_install(*requirements_of(extra))
