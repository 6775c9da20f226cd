"""Files of real models, for tests and fuzzers."""

from pathlib import Path

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.utils import filter_repo_objects

_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


def download(model_id: str, patterns: list[str]) -> Path:
    """The model's folder in the hub's cache, with its config and the files that match.

    `snapshot_download` needs a listing that some mirrors lack, and then returns whatever part is cached as if it were
    the whole.
    """
    info = model_info(model_id)
    names = [file.rfilename for file in info.siblings or []]
    for name in filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES):
        hf_hub_download(model_id, name, revision=info.sha)
    return Path(hf_hub_download(model_id, "config.json", revision=info.sha)).parent
