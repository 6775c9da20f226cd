"""The hub client's cache, which other programs share, and our own folder of downloaded weights.

Weights that the shared cache has are reused. None are put there, since we could then never tell whether they may go.
"""

from collections.abc import Collection
from pathlib import Path

from openllm.store import layout


def shared_dir() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def repo_dir(repo_id: str) -> Path:
    return shared_dir() / f"models--{repo_id.replace('/', '--')}"


def snapshot_dir(repo_id: str, revision: str) -> Path | None:
    """Where the cache holds files of that revision, if it does. The folder is named for the commit."""
    ref = repo_dir(repo_id) / "refs" / revision
    snapshot = repo_dir(repo_id) / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    return snapshot if snapshot.is_dir() else None


def own_dir(repo_id: str) -> Path:
    return layout.downloads_dir() / repo_id.lower().replace("/", "--")


def is_blob(file: Path) -> bool:
    """Whether it is a download that is named for its contents, which nobody writes to."""
    real, shared = file.resolve(), shared_dir().resolve()
    return real.is_relative_to(layout.downloads_dir().resolve()) or (
        real.is_relative_to(shared) and "blobs" in real.relative_to(shared).parts[:2]
    )


def unused_downloads(repo_ids: Collection[str] | None) -> list[Path]:
    """Our downloads, of those repositories or of all, that are unfinished or that no entry links to."""
    # What is given for an id may be any path.
    folders = [each for each in layout.downloads_dir().glob("*/") if repo_ids is None or each in map(own_dir, repo_ids)]
    return [file for folder in folders for file in layout.files_under(folder) if file.stat().st_nlink == 1]


def free_downloads(repo_ids: Collection[str] | None) -> int:
    """Delete the unused downloads, and return the bytes freed."""
    num_bytes = 0
    for file in unused_downloads(repo_ids):
        num_bytes += file.stat().st_size
        file.unlink()
    return num_bytes
