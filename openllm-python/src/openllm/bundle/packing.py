"""Have BentoML make a Bento of a folder, and put it in the store without risk to one that is there."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from openllm.store import bentos, entries, layout
from openllm.usage_reports import NO_USAGE_REPORTS
from openllm_core.exceptions import OpenLLMException, ValidationError

PACKING_VARIABLE = "_OPENLLM_PACKING"
"""Set while BentoML imports the service only to describe it."""
SERVICE_MODULE = "openllm_service"

# A container's own loopback is of no use to anyone. These reach only the image, not a local `bentoml serve`.
_IMAGE_VARIABLES = {**NO_USAGE_REPORTS, "OPENLLM_HOST": "0.0.0.0"}
_README = """\
A language model behind OpenLLM's server, made by `openllm build`.

`src/openllm-bento.json` holds its settings and its models' tags. Install it from the folder `src`, with
`pip install -r ../env/python/requirements.txt`. Set `OPENLLM_API_KEY` where it is served.
"""


def pack(source: Path, tag: str, model_tags: Sequence[str], requirements: Sequence[str]) -> Path:
    """Build in a home of its own beside `source`, and return the Bento's folder there."""
    name, _, version = tag.partition(":")
    home, bentofile = source.with_name("home"), source.with_name("bentofile.yaml")
    home.mkdir()
    (home / "models").symlink_to(layout.models_dir(), target_is_directory=True)
    options = {
        "service": f"{SERVICE_MODULE}:service",
        "name": name,
        "description": _README,
        "include": ["*"],
        "models": list(model_tags),
        "envs": [{"name": name, "value": value} for name, value in _IMAGE_VARIABLES.items()],
        "python": {"packages": list(requirements)},
    }
    bentofile.write_text(json.dumps(options), encoding="utf-8")  # JSON is YAML.
    # BentoML imports the service, and keeps its module and its configuration for the life of the process.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENLLM")}
    done = subprocess.run(
        [sys.executable, "-P", "-m", "bentoml", "build", "--bentofile", bentofile, "--version", version, "-o", "tag"],
        cwd=source,
        env=environment | NO_USAGE_REPORTS | {"BENTOML_HOME": str(home), PACKING_VARIABLE: "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"])[-1]
        raise OpenLLMException(f"BentoML could not build {tag}: {reason}")
    return layout.tag_path(home / "bentos", tag)


def check_place(tag: str, *, overwrite: bool) -> None:
    if (taken := bentos.find(tag)) is None:
        return
    if not taken.is_ours:
        raise ValidationError(f"{tag} is a Bento that OpenLLM did not build: choose another --bento-version.")
    if not overwrite:
        raise ValidationError(f"{tag} exists: choose another --bento-version, or pass --overwrite.", param="overwrite")


def install(built: Path, tag: str, *, overwrite: bool) -> None:
    """An older Bento is only set aside until the new one is whole."""
    bentoml = entries.import_bentoml()
    place, older = layout.tag_path(layout.bentos_dir(), tag), built.with_name(f"{built.name}~older")
    with entries.locked(tag):
        check_place(tag, overwrite=overwrite)
        if place.exists():
            place.rename(older)
        try:
            bentoml.import_bento(str(built), "folder")
        except BaseException:
            shutil.rmtree(place, ignore_errors=True)
            if older.exists():
                older.rename(place)
            raise
