"""Reading a checkpoint's small files, which people edit."""

import atexit
import codecs
import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from openllm_core.exceptions import ModelLoadError
from openllm_core.model_configs import clean_config

_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CONFIG = "config.json"
_EDITED = (".json", ".jinja")


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file. A model's config.json comes with its numbers in their right types."""
    try:
        value = json.loads(file.read_bytes()) if file.is_file() else {}
        if file.name == _CONFIG and isinstance(value, dict):
            return clean_config(value, file)
    except OSError as error:
        raise ModelLoadError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    except (RecursionError, ValueError) as error:
        raise ModelLoadError(f"{file} is not a JSON object ({error}): mend it, or download it again.") from error
    if not isinstance(value, dict):
        raise ModelLoadError(f"{file} is not a JSON object: mend it, or download it again.")
    return value


def read_text(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise ModelLoadError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    if "\0" in text:
        raise _not_utf8(file)
    return text


def _not_utf8(file: Path) -> ModelLoadError:
    return ModelLoadError(f"{file} is in UTF-16 or some other encoding than UTF-8: save it as UTF-8.")


def clean_folder(folder: Path) -> Path:
    """The folder, or a stand-in for it if a small file has a byte order mark, or config.json a size such as `64.0`.

    transformers, PEFT and vLLM open those files themselves, and fail at these or keep the mark as text. The stand-in
    has clean copies, and links to all else. It lasts as long as the process, since they keep its path.
    """
    if not folder.is_dir() or not any(map(_needs_cleaning, [*folder.glob("*"), *folder.glob("*/*.jinja")])):
        return folder
    scratch = tempfile.mkdtemp(prefix="openllm-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return _mirror(folder, Path(scratch, folder.resolve().name))


def _mirror(folder: Path, target: Path) -> Path:
    target.mkdir()
    for file in folder.iterdir():
        if any(map(_has_bom, file.glob("*.jinja"))):
            _mirror(file, target / file.name)
        elif _needs_cleaning(file) and (text := _clean_text(file)) is not None:
            (target / file.name).write_text(text, "utf-8")
            shutil.copystat(file, target / file.name)  # What is derived from a file goes by its time.
        else:
            (target / file.name).symlink_to(file.absolute())
    return target


def _needs_cleaning(file: Path) -> bool:
    if file.name == _CONFIG:
        with contextlib.suppress(ModelLoadError, OSError):
            return _has_bom(file) or json.dumps(read_json(file)) != json.dumps(json.loads(file.read_bytes()))
    return _has_bom(file)


def _has_bom(file: Path) -> bool:
    if file.suffix in _EDITED:
        with contextlib.suppress(OSError), file.open("rb") as stream:
            return stream.read(3).startswith(_BOMS)
    return False


def _clean_text(file: Path) -> str | None:
    """None if it cannot be read. It may be no part of the model, so that is for its reader to report."""
    try:
        if file.name == _CONFIG:
            return json.dumps(read_json(file))
        return json.dumps(json.loads(file.read_bytes())) if file.suffix == ".json" else read_text(file)
    except (ModelLoadError, RecursionError, ValueError):
        return None
