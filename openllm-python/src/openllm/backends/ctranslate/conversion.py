"""A checkpoint in CTranslate2's format. It keeps the stored precision, so one conversion serves every dtype."""

import json
import logging
import shutil
from pathlib import Path

import attrs
import ctranslate2
from filelock import FileLock

from openllm_core.backend import ModelFiles
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

FORMAT_VERSION = 1
"""Raise it with any change to what the folder holds."""

FACTS_FILE = "openllm.json"


@attrs.frozen(kw_only=True)
class Facts:
    """What we need of the checkpoint, noted at conversion so that later starts do not import transformers."""

    vocab_size: int
    context_length: int
    is_context_fixed: bool
    """False for relative positions and ALiBi, with which any length runs."""
    decoder_opening: list[int]
    """The tokens before an encoder-decoder's output. Empty for a decoder."""
    frame_ids: list[int]
    """BOS and EOS. CTranslate2 does not run an encoder on an input that has nothing else."""


def converted(files: ModelFiles, trust_remote_code: bool) -> tuple[Path, Facts]:
    """Return the converted model, after making it if it is not there. A folder under its final name is whole."""
    # A newer library reads an older one's files but not the reverse, and may mend its converter.
    folder = files.cache_dir / f"ctranslate-{ctranslate2.__version__}.v{FORMAT_VERSION}"
    if not folder.exists():
        try:
            files.cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.exists():
                    _convert(files.path, folder, trust_remote_code)
        except OSError as error:
            cure = "Free space, or move BENTOML_HOME."
            raise ModelLoadError(f"Cannot write the converted model to {folder}: {error.strerror}. {cure}") from error
    try:
        return folder, Facts(**json.loads((folder / FACTS_FILE).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelLoadError(f"{folder} is damaged. Delete it, and it is made again.") from error


def _convert(checkpoint: Path, folder: Path, trust_remote_code: bool) -> None:
    from openllm.backends.ctranslate.converter import convert

    logger.info("Converting the model for CTranslate2. This is done once.")
    partial = Path(f"{folder}.partial")
    try:
        facts = convert(checkpoint, partial, trust_remote_code)
        (partial / FACTS_FILE).write_text(json.dumps(attrs.asdict(facts)), "utf-8")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
