"""What a Bento installs. Our packages are named by their files, since on PyPI the names are another project's."""

from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, metadata, requires, version
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from openllm.bundle.code import Code, is_from_index
from openllm.bundle.manifest import WHEELS_FOLDER
from openllm.extras import requirements_of
from openllm.llm.settings import LLMSettings
from openllm_core.exceptions import ValidationError
from openllm_core.json_files import read_json
from openllm_core.resources import local_resource

CPU_TORCH_LINKS = "https://download.pytorch.org/whl/cpu/torch/"
"""A page of links, not the index: uv would take numpy and others from that index alone, whatever their versions."""


def list_requirements(setup: LLMSettings, backend: str, model: Path, code: Code, wheels: Sequence[Path]) -> list[str]:
    """The lines of requirements.txt. What we depend on directly is pinned to the version that is installed here."""
    for_gpu = _is_for_gpu(setup, backend)
    by_backend = _backend_requirements(setup, backend, model, for_gpu)
    added = [*map(_checked, [*by_backend, *setup.config.family.requirements, *sorted(code.from_index)])]
    declared = map(Requirement, requires("openllm") or ())
    usual = [each for each in declared if not each.marker or each.marker.evaluate({"extra": ""})]
    # A package that is not installed here may need other versions of those that are, as vLLM does of torch.
    can_pin = all(_installed_version(each) for each in added)
    packed = {each.name for each in code.to_repack}
    lines = [f"./{WHEELS_FOLDER}/{wheel.name}" for wheel in wheels]
    if not for_gpu:
        lines += _cpu_torch()
        packed.add("torch")
    for requirement in [*usual, *added] if can_pin else added:
        if canonicalize_name(requirement.name) not in packed:
            lines.append(_pinned(requirement) if can_pin else str(requirement))
    return list(dict.fromkeys(lines))


def _is_for_gpu(setup: LLMSettings, backend: str) -> bool:
    if backend == "vllm" or setup.config.family.requires_gpu:
        return True
    return setup.engine.device != ("cpu",) if setup.engine.device else local_resource() != "cpu"


def _backend_requirements(setup: LLMSettings, backend: str, model: Path, for_gpu: bool) -> list[str]:
    stored_as = (read_json(model / "config.json").get("quantization_config") or {}).get("quant_method")
    wanted = {backend, stored_as}
    if backend == "pt" and setup.model.adapter_map:
        wanted.add("peft")
    if backend == "pt" and for_gpu and setup.engine.quantize in ("int8", "int4"):
        wanted.add("bitsandbytes")
    extras = [extra for extra in metadata("openllm").get_all("Provides-Extra", []) if extra in wanted]
    lines = [line for extra in extras for line in requirements_of(extra)]
    if backend == "vllm" and (setup.engine.quantize or stored_as) in ("int4", "bitsandbytes"):
        lines.append("vllm-bnb-plugin")
    return lines


def _cpu_torch() -> Iterator[str]:
    """PyPI's torch for Linux brings several GB of CUDA. Elsewhere it is a CPU build."""
    release = Version(version("torch")).base_version
    yield f"--find-links {CPU_TORCH_LINKS}"
    yield f'torch=={release}+cpu; sys_platform == "linux"'
    yield f'torch=={release}; sys_platform != "linux"'


def _checked(line: str) -> Requirement:
    """Nothing but one requirement: no option, no second line and no password."""
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        requirement = None
    if requirement is None or not line.isprintable():
        raise ValidationError(f"The family's requirement {line!r} is not one: write it as pip takes it.")
    if requirement.url and "@" in urlsplit(requirement.url).netloc:
        raise ValidationError(f"The URL of {requirement.name} has a login, which a Bento must not hold: remove it.")
    return requirement


def _installed_version(requirement: Requirement) -> str | None:
    try:
        installed = Version(version(requirement.name)).public
    except PackageNotFoundError:
        return None
    return installed if requirement.specifier.contains(installed, prereleases=True) else None


def _pinned(requirement: Requirement) -> str:
    installed = _installed_version(requirement)
    if requirement.url or not installed or not is_from_index(requirement.name):
        return str(requirement)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}=={installed}" + (f"; {requirement.marker}" if requirement.marker else "")
