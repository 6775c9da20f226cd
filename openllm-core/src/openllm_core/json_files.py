"""Reading a checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from openllm_core.exceptions import ModelLoadError


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except OSError as error:
        raise ModelLoadError(f"Cannot read {file}: {error.strerror}.") from error
    except (TypeError, ValueError) as error:
        raise ModelLoadError(f"{file} is not a JSON object ({error}): mend it, or download it again.") from error
