"""All that a Bento says of itself, as data. Every later release must read each format that was ever written."""

import json
from pathlib import Path
from typing import Any, Self

import attrs
import cattrs

from openllm.store.bentos import MANIFEST
from openllm_core.exceptions import ModelLoadError

FORMAT_VERSION = 1

CODE_FOLDER = "code"
TEMPLATE_FILE = "chat_template.jinja"
WHEELS_FOLDER = "wheels"


@attrs.frozen(kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    service_name: str
    """BentoML looks the service up by this, and a later release may give the model another family."""
    settings: dict[str, Any]
    """Keywords of `openllm.start`. A chat template is named relative to the manifest."""
    config: dict[str, Any]
    """OPENLLM_CONFIG, which alone can hold a family's own fields."""
    models: dict[str, str]
    """The tag for each id in the settings."""
    adapters: dict[str, str]

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys([*self.models.values(), *self.adapters.values()]))

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(attrs.asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            data = json.loads((folder / MANIFEST).read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise ModelLoadError(
                    f"This Bento has format {data['format_version']}, and this OpenLLM reads up to {FORMAT_VERSION}: "
                    "install the Bento's own requirements, which hold the OpenLLM that built it."
                )
            return cattrs.structure(data, cls)
        except (OSError, ValueError, KeyError, TypeError, cattrs.BaseValidationError) as error:
            raise ModelLoadError(f"{folder / MANIFEST} is damaged ({error!r}): build the Bento again.") from error
