"""Tell by their names which `mmproj` file, with its image tower, belongs to a GGUF model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

GGML_TYPE = r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*)"
NO_PROJECTOR = "none"
"""As the setting `mmproj`."""

_NOT_OF_THE_MODEL = re.compile(
    rf"(?<![a-z0-9])(?:{GGML_TYPE}|\d{{5}}-of-\d{{5}}|mmproj|model|gguf|i1|imat|fp16|fp32)(?![a-z0-9])", re.IGNORECASE
)
_SIDE_FILES = frozenset({"imatrix", "mtp", "dflash", "eagle3"})
"""Other GGUF files that lie beside a model, and are none."""
_TYPES = ("bf16", "f16", "f32")
"""The best first. Towers are trained in the first, and a quantised one sees less well than any of these."""


def is_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in name.lower()


def match_projector(model: str, names: Collection[str], *, is_repository: bool) -> str:
    """The best of the model's own, or nothing where that is in doubt.

    One is the model's own if its name says nothing that the model's does not, and fits no other model there. A
    repository is about one model, so its only projector may have any name that is not another model's.
    """
    own, folder = _words(model), PurePosixPath(model).parent
    models = [name for name in names if name.endswith(".gguf") and not is_projector(name)]
    taken = {PurePosixPath(name).parent for name in models} - {folder, *folder.parents}
    found = [name for name in names if is_projector(name) and name != model and PurePosixPath(name).parent not in taken]
    found = [name for name in found if PurePosixPath(name).parent == folder] or found
    within = [name for name in models if any(PurePosixPath(name).is_relative_to(_home(each)) for each in found)]
    rivals = [words for words in map(_words, within) if words != own and not words & _SIDE_FILES]

    def is_own(words: frozenset[str]) -> bool:
        is_disputed = any(words <= rival for rival in rivals)
        if is_repository and len(set(map(_words, found))) == 1:
            return words <= own or not is_disputed
        return words <= own and not is_disputed

    fitting = [name for name in found if _words(name) == own] or [name for name in found if is_own(_words(name))]
    return min(fitting, key=lambda name: (-len(_words(name)), _rank(name), name), default="")


def _home(projector: str) -> PurePosixPath:
    """The folder of the models that it may be for."""
    folder = PurePosixPath(projector).parent
    return folder.parent if "mmproj" in folder.name.lower() else folder


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", _NOT_OF_THE_MODEL.sub(" ", PurePosixPath(name).name).lower()))


def _rank(name: str) -> int:
    words = re.findall(r"[a-z0-9]+", PurePosixPath(name).name.lower())
    return next((rank for rank, kind in enumerate(_TYPES) if kind in words), len(_TYPES) + ("q8" not in words))
