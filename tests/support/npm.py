"""Programs from npm, which are kept between runs."""

import hashlib
import subprocess
from pathlib import Path

_KEPT = Path.home() / ".cache" / "openllm-tests" / "npm"


def install(versions):
    """Return the folder that holds their `node_modules`."""
    packages = [f"{name}@{version}" for name, version in versions.items()]
    folder = _KEPT / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    if not (folder / "installed").exists():
        options = ["--prefix", folder, "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", *options, *packages], check=True)
        (folder / "installed").touch()
    return folder
