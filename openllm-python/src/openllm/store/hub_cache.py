"""The hub client's cache, in its documented layout, and our record of the weights that we put there."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from openllm.store import layout


def repo_dir(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo_id.replace('/', '--')}"


def snapshot_dir(repo_id: str, revision: str) -> Path | None:
    """Where the cache holds files of that revision, if it does. The folder is named for the commit."""
    ref = repo_dir(repo_id) / "refs" / revision
    snapshot = repo_dir(repo_id) / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    return snapshot if snapshot.is_dir() else None


def note_revision(repo_id: str, revision: str, commit: str) -> None:
    """Point a branch at its snapshot, so that it is found offline. The client does not when asked for a commit."""
    ref = repo_dir(repo_id) / "refs" / revision
    if not commit.startswith(revision) and snapshot_dir(repo_id, revision) != snapshot_dir(repo_id, commit):
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)


def partial_path(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.openllm.incomplete")


def record_download(repo_id: str, blob: Path) -> None:
    """Note that this blob is ours to free. One that the user downloaded is not."""
    layout.downloads_dir().mkdir(parents=True, exist_ok=True)
    draft = layout.downloads_dir() / f"{blob.parent.parent.name}-{blob.name}.draft"
    draft.write_text(json.dumps({"repo_id": repo_id, "blob": str(blob.absolute())}))
    draft.replace(draft.with_suffix(".json"))


def unused_downloads(repo_ids: Collection[str] | None) -> dict[Path, Path]:
    """Our blobs, of those repositories or of all, that are unfinished or that no entry links to, by their records."""
    unused = {}
    for record in layout.downloads_dir().glob("*.json"):
        data = json.loads(record.read_bytes())
        blob = Path(data["blob"])
        is_asked_for = repo_ids is None or data["repo_id"].lower() in repo_ids
        if is_asked_for and not (blob.exists() and blob.stat().st_nlink > 1):
            unused[record] = blob
    return unused


def free_downloads(repo_ids: Collection[str] | None) -> int:
    """Delete the unused downloads, and return the bytes freed."""
    num_bytes = 0
    for record, blob in unused_downloads(repo_ids).items():
        for link in layout.files_under(blob.parent.parent / "snapshots"):
            if link.resolve() == blob.resolve():
                link.unlink()
        for file in (blob, partial_path(blob)):
            num_bytes += layout.size_of(file)
            file.unlink(missing_ok=True)
        record.unlink()
    return num_bytes
