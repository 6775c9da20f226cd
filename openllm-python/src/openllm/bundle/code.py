"""The user's own code that a Bento needs: an `LLM` subclass with what it imports, and plug-ins."""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import distribution, entry_points, packages_distributions, requires
from pathlib import Path

import attrs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from openllm.bundle.wheels import OURS, Installed, files_of_module
from openllm_core.auto import ENTRY_POINT_GROUP, AutoConfig
from openllm_core.exceptions import ValidationError
from openllm_core.families import BUILT_IN


@attrs.define
class Code:
    sources: dict[str, Path] = attrs.Factory(dict)
    """Python files that are in no distribution."""
    to_repack: list[Installed] = attrs.Factory(list)
    """An index may lack these, or have a stranger's package under the same name."""
    from_index: set[str] = attrs.Factory(set)


def find_code(llm_class: str | None, model_id: str, backend: str) -> Code:
    """The class's module must be importable by now."""
    code = Code(to_repack=[*OURS, *_plug_ins(model_id, backend, may_register=llm_class is not None)])
    if llm_class:
        _follow_imports(_top_level(llm_class.partition(":")[0]), code, packages_distributions())
    code.to_repack = list(dict.fromkeys(code.to_repack))
    return code


def is_from_index(name: str) -> bool:
    """Not from a folder, a file or a URL. conda's packages name the folder that they were built in."""
    found = distribution(name)
    return found.read_text("direct_url.json") is None or (found.read_text("INSTALLER") or "").strip() == "conda"


def _plug_ins(model_id: str, backend: str, *, may_register: bool) -> Iterator[Installed]:
    entries = list(entry_points(group="openllm.backends", name=backend))
    if (family := AutoConfig.infer_class_from_id(model_id)) not in BUILT_IN:
        module = _top_level(family.__module__)
        offers = [entry for entry in entry_points(group=ENTRY_POINT_GROUP) if _top_level(entry.module) == module]
        if not offers and not may_register:
            cure = f"give it an entry point in {ENTRY_POINT_GROUP}, or register it in the module of llm_class"
            raise ValidationError(f"The family {family.start_name} is registered only in this process: {cure}.")
        entries += offers
    return (Installed(entry.dist.name, [_top_level(entry.module)]) for entry in entries if entry.dist)


def _follow_imports(root: str, code: Code, providers: Mapping[str, Sequence[str]]) -> None:
    if root == "__main__":
        raise ValidationError("A Bento cannot import __main__: put the class in a module.", param="llm_class")
    seen = {*sys.stdlib_module_names, "__main__", *(module for each in code.to_repack for module in each.modules)}
    our_needs = {canonicalize_name(Requirement(line).name) for line in requires("openllm") or ()}
    waiting = {root} - seen
    while waiting:
        seen.add(module := waiting.pop())
        for name in providers.get(module, ()):
            if module != root and (is_from_index(name) or canonicalize_name(name) in our_needs):
                code.from_index.add(name)
            else:
                code.to_repack.append(Installed(name, [module]))
        if module not in providers:
            sources = {name: file for name, file in files_of_module(module).items() if file.suffix == ".py"}
            code.sources |= sources
            waiting |= {name for file in sources.values() for name in _imported_by(file)} - seen


def _imported_by(file: Path) -> Iterator[str]:
    """Top-level names, from inside functions too."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        raise ValidationError(f"{file} is not valid Python ({error}): mend it.", param="llm_class") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_top_level(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield _top_level(node.module)


def _top_level(module: str) -> str:
    return module.partition(".")[0]
