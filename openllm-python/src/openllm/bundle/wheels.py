"""Make a wheel of what is installed. It takes no checkout, no index and no build tool, and it is the code that ran."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Collection, Iterator
from email.parser import HeaderParser
from importlib.metadata import Distribution, distribution
from importlib.util import find_spec
from pathlib import Path

import attrs
from packaging.utils import canonicalize_name

_OF_THE_INSTALLATION = {"INSTALLER", "RECORD", "REQUESTED", "direct_url.json", "uv_build.json", "uv_cache.json"}


def _canonical(name: str) -> str:
    return canonicalize_name(name)


@attrs.frozen
class Installed:
    """A distribution, with the top-level modules that it is needed for. An editable one has no record of those."""

    name: str = attrs.field(converter=_canonical)
    modules: Collection[str] = attrs.field(default=(), eq=False)

    def write_wheel(self, folder: Path) -> Path:
        found = distribution(self.name)
        stem = f"{self.name.replace('-', '_')}-{found.version}"
        files = dict(_recorded_files(found))
        for module in self.modules:
            files |= files_of_module(module)
        path = folder / f"{stem}-{_compatibility(found)}.whl"
        _write(path, files, record=f"{next(name for name in files if name.endswith('.dist-info/WHEEL'))[:-5]}RECORD")
        return path


OURS = [Installed(name, [name.replace("-", "_")]) for name in ("openllm-core", "openllm-client", "openllm")]


def files_of_module(name: str) -> dict[str, Path]:
    """Those of a top-level module or package, by their paths from `sys.path`. Hidden files are left out."""
    spec = find_spec(name)
    if spec is None:
        return {}
    if spec.submodule_search_locations is None:
        return {Path(spec.origin).name: Path(spec.origin)} if spec.origin and spec.has_location else {}
    folders = map(Path, spec.submodule_search_locations)
    files = {Path(name, file.relative_to(folder)): file for folder in folders for file in folder.rglob("*")}
    return {path.as_posix(): file for path, file in files.items() if file.is_file() and not _is_stray(path)}


def _is_stray(path: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.parts)


def _recorded_files(found: Distribution) -> Iterator[tuple[str, Path]]:
    for file in found.files or ():
        is_metadata = file.parts[0].endswith(".dist-info")
        # Scripts are made again from the entry points, and an editable install's hook leads to a checkout.
        is_made_by_installer = file.parts[0] == ".." or file.suffix in (".pth", ".pyc") or "__editable__" in file.name
        if not is_made_by_installer and not (is_metadata and file.name in _OF_THE_INSTALLATION):
            yield file.as_posix(), Path(file.locate())


def _compatibility(found: Distribution) -> str:
    """The wheel's tags as its name joins them, such as py2.py3-none-any."""
    tags = HeaderParser().parsestr(found.read_text("WHEEL") or "").get_all("Tag", [])
    return "-".join(".".join(sorted(set(parts))) for parts in zip(*(tag.split("-") for tag in tags), strict=True))


def _write(path: Path, files: dict[str, Path], *, record: str) -> None:
    """With no times in it, so that the same files give the same bytes."""
    rows = io.StringIO()
    table = csv.writer(rows, lineterminator="\n")
    with zipfile.ZipFile(path, "w") as wheel:
        for name, file in sorted(files.items()):
            data = file.read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            table.writerow([name, f"sha256={digest}", len(data)])
            wheel.writestr(_member(name), data, zipfile.ZIP_DEFLATED)
        table.writerow([record, "", ""])
        wheel.writestr(_member(record), rows.getvalue(), zipfile.ZIP_DEFLATED)


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o100644 << 16  # An image installs as root, and serves as another user.
    return member
