"""A checkpoint in CTranslate2's format. It keeps the stored precision, so one conversion serves every dtype."""

import json
import logging
import shutil
from pathlib import Path

import attrs
import ctranslate2
from filelock import FileLock

from openllm.backends.ctranslate.facts import Facts
from openllm.store.contents import hash_file, new_hash
from openllm_core.backend import ModelFiles
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

FORMAT_VERSION = 2
"""Raise it with any change to what the folder holds."""

FACTS_FILE = "openllm.json"
_CHECKSUM_FILE = "checksum"


def converted(files: ModelFiles, trust_remote_code: bool) -> tuple[Path, Facts]:
    """Return the converted model, after making it if it is not there whole."""
    # A newer library reads an older one's files but not the reverse, and may mend its converter.
    folder = files.cache_dir / f"ctranslate-{ctranslate2.__version__}.v{FORMAT_VERSION}"
    try:
        if not _is_whole(folder):
            files.cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not _is_whole(folder):
                    _convert(files, folder, trust_remote_code)
    except OSError as error:
        cure = "Free space, or move BENTOML_HOME."
        raise ModelLoadError(f"Cannot write the converted model to {folder}: {error.strerror}. {cure}") from error
    return folder, Facts(**json.loads((folder / FACTS_FILE).read_bytes()))


def _is_whole(folder: Path) -> bool:
    return (folder / _CHECKSUM_FILE).is_file() and (folder / _CHECKSUM_FILE).read_bytes() == _checksum(folder)


def _checksum(folder: Path) -> bytes:
    """It takes in the name of the folder above, so that it fits no conversion of other weights."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != _CHECKSUM_FILE)
    return new_hash(ascii([folder.parent.name, *((file.name, hash_file(file)) for file in files)]).encode()).digest()


def _convert(files: ModelFiles, folder: Path, trust_remote_code: bool) -> None:
    from openllm.backends.ctranslate.converter import convert

    if folder.exists():
        logger.warning("%s is damaged, and is made again.", folder)
        shutil.rmtree(folder)
    logger.info("Converting the model for CTranslate2. This is done once.")
    partial = Path(f"{folder}.partial")
    try:
        with files.reading():
            facts = convert(files.path, partial, trust_remote_code)
        (partial / FACTS_FILE).write_text(json.dumps(attrs.asdict(facts)), "utf-8")
        (partial / _CHECKSUM_FILE).write_bytes(_checksum(partial))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
