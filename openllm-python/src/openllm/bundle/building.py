"""`build`: from settings to a Bento in BentoML's store."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from openllm.bundle import packing
from openllm.bundle.code import find_code
from openllm.bundle.manifest import CODE_FOLDER, TEMPLATE_FILE, WHEELS_FOLDER, Manifest
from openllm.bundle.plan import BuildPlan
from openllm.bundle.requirements import list_requirements
from openllm.store import layout, tags
from openllm_core.exceptions import OpenLLMException

_MAX_STEM_LENGTH = 55


def build(settings: Mapping[str, Any], *, bento_version: str | None = None, overwrite: bool = False) -> str:
    """Return the Bento's tag. Without a version it is a digest of the contents, so an equal Bento may be replaced."""
    plan = BuildPlan.read(settings)
    name = bento_name(plan.setup.model_id)
    if bento_version is not None:
        bento_version = tags.checked_version(bento_version, "Bento")
        packing.check_place(f"{name}:{bento_version}", overwrite=overwrite)
    manifest, model = plan.store_models()
    try:
        layout.builds_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=layout.builds_dir()) as workshop:
            source = Path(workshop, "source")
            requirements = _fill(source, plan, manifest, model.path)
            tag = f"{name}:{bento_version or _digest(source, requirements)}"
            built = packing.pack(source, tag, manifest.tags, requirements)
            packing.install(built, tag, overwrite=overwrite or bento_version is None)
    except OSError as error:
        cure = "check the disk's free space and permissions"
        raise OpenLLMException(f"Could not write the Bento {name} ({error}): {cure}.") from error
    return tag


def bento_name(model_id: str) -> str:
    """The last part of the id, in the characters that BentoML, Docker and Kubernetes all take."""
    path = model_id.removeprefix("ollama:").rstrip("/\\")
    last = re.split(r"[/\\]", path)[-1].partition(":")[0].lower().removesuffix(".gguf")
    stem = re.sub(r"[^a-z0-9]+", "-", last)[:_MAX_STEM_LENGTH].strip("-")
    return f"{stem or 'model'}-service"


def _fill(source: Path, plan: BuildPlan, manifest: Manifest, model: Path) -> list[str]:
    """Write the Bento's own files, and return its requirements."""
    backend = manifest.settings["backend"]
    code = find_code(manifest.settings.get("llm_class"), plan.setup.model_id, backend)
    (source / WHEELS_FOLDER).mkdir(parents=True)
    manifest.write(source)
    shutil.copyfile(Path(__file__).with_name("entry.py"), source / f"{packing.SERVICE_MODULE}.py")
    if plan.template:
        (source / TEMPLATE_FILE).write_text(plan.template, encoding="utf-8")
    for name, file in code.sources.items():
        (source / CODE_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, source / CODE_FOLDER / name)
    wheels = [each.write_wheel(source / WHEELS_FOLDER) for each in code.to_repack]
    return list_requirements(plan.setup, backend, model, code, wheels)


def _digest(source: Path, requirements: Sequence[str]) -> str:
    digest = hashlib.sha256("\n".join(requirements).encode())
    for file in layout.files_under(source):
        digest.update(b"\0" + bytes(file.relative_to(source)) + b"\0" + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]
