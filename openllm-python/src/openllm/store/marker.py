"""What an entry's `openllm.json` holds."""

import time

import attrs

from openllm.store.projectors import NO_PROJECTOR

FORMAT_VERSION = 1
MARKER = "openllm.json"


@attrs.frozen(kw_only=True)
class Marker:
    format_version: int = FORMAT_VERSION
    model_id: str
    created: float = attrs.Factory(time.time)
    main_file: str = ""
    projector: str = ""
    """The file with a GGUF model's image tower."""
    mmproj: str = ""
    """The setting that chose it, if one did."""
    with_code: bool = False
    revisions: dict[str, float] = attrs.Factory(dict)
    """The hub's branches and tags that led here, each with the time when it last moved here."""
    sizes: dict[str, int] = attrs.Factory(dict)
    fingerprint: str | None = None
    shared: dict[str, tuple[int, int]] = attrs.Factory(dict)
    """This and `fingerprint` are set only where weights are linked to a user's folder: see `links`."""

    def honours(self, mmproj: str) -> bool:
        """Whether the entry has the files that this setting asks for."""
        return mmproj == self.mmproj or (mmproj == NO_PROJECTOR and bool(self.main_file) and not self.projector)
