"""Tags, `<format>-<name>:<version>`, within what BentoML allows: lower case, and 63 characters a part."""

import hashlib
import re

from openllm_core.exceptions import ValidationError

_MAX_LENGTH = 63
_PART = r"[a-z0-9](?:[-._a-z0-9]{0,61}[a-z0-9])?"
_TAG = re.compile(rf"(?=(?:safetensors|legacy|gguf|adapter|custom)-){_PART}:{_PART}")


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def tag_name(*words: str, identity: str = "") -> str:
    """Join the words. A hash keeps names apart that lose something here, or that differ only in `identity`."""
    whole = "-".join(filter(None, words)).replace("/", "--").lower()
    if not identity and re.fullmatch(_PART, whole):
        return whole
    digest = hashlib.sha256(f"{whole}\0{identity}".encode(errors="surrogateescape")).hexdigest()[:8]
    readable = re.sub(r"[^-._a-z0-9]+", "-", whole)
    return f"{readable[: _MAX_LENGTH - len(digest) - 1]}-{digest}"


def checked_version(version: str, owner: str = "model") -> str:
    if not re.fullmatch(_PART, version.lower()) or version.lower() == "latest":
        rule = "use up to 63 letters, digits and inner . _ -, and not 'latest'"
        raise ValidationError(f"{version!r} cannot be a {owner}'s version: {rule}.", param=f"{owner.lower()}_version")
    return version.lower()
