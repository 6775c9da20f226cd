"""What the command line gives to a benchmark."""

from dataclasses import dataclass
from pathlib import Path, PurePath

from tools.race import LOADS, Load

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DENSE = "HuggingFaceTB/SmolLM3-3B"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
HYBRID = "random-qwen3.5-0.6B"
"""`checkpoints` writes it."""

PEERS = ("llama", "ik", "vllm")
CHECKPOINT_MODES = {"default": "F16", "int8": "Q8_0", "int4": "Q4_0"}
FILE_MODES = ("Q8_0", "Q4_K_M", "Q4_0")
"""In these we read the same GGUF file as the peers."""
GGUF_TYPES = CHECKPOINT_MODES | {mode: mode for mode in FILE_MODES}
"""Each of our modes, and the peers' weights of about the same size."""


def quantize_of(mode: str) -> str | None:
    return mode if mode in ("int8", "int4") else None


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    draft_model: str
    modes: list[str]
    loads: list[str]
    rounds: int
    seed: str
    max_requests: int | None
    max_tokens: int | None
    out: Path
    llama_bin: Path | None
    ik_bin: Path | None
    ik_flags: str
    pairs: list[str] | None
    slot_tokens: int
    gguf_dir: Path | None
    vllm_python: Path | None
    openvino_python: Path | None
    text: Path | None
    windows: int
    image_size: tuple[int, int]

    @property
    def model_name(self) -> str:
        return PurePath(self.model).name

    def load(self, name: str) -> Load:
        return self.shortened(LOADS[name])

    def shortened(self, load: Load) -> Load:
        return load._replace(requests=self.num_requests(load.requests), new_tokens=self.num_tokens(load.new_tokens))

    def num_requests(self, usual: int) -> int:
        return min(usual, self.max_requests or usual)

    def num_tokens(self, usual: int) -> int:
        return min(usual, self.max_tokens or usual)

    def model_for(self, mode: str) -> str:
        return str(self.gguf(mode)) if mode in FILE_MODES else self.model

    def gguf(self, mode: str) -> Path:
        if self.gguf_dir is None:
            raise SystemExit("This needs GGUF files: give their folder with --gguf-dir.")
        path = self.gguf_dir / f"{self.model_name}-{GGUF_TYPES[mode]}.gguf"
        if not path.is_file():
            raise SystemExit(f"{path} does not exist. docs/internals/benchmarks.md says how to make it.")
        return path
