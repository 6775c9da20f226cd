"""LoRA adapters: checked before the engine starts, and loaded before it serves."""

import torch
import transformers
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from openllm.weights.adapters import Adapter, read_adapter
from openllm_core.backend import ModelSpec
from openllm_core.exceptions import ModelLoadError, NotFoundError, UnsupportedError


class Adapters:
    def __init__(self, spec: ModelSpec) -> None:
        adapters = [read_adapter(name, path) for name, path in spec.adapters.items()]
        self.ranks = [_rank(adapter) for adapter in adapters]
        self.targets = sorted({module.rpartition(".")[2] for adapter in adapters for module in adapter.lora or ()})
        """The kinds of layer to prepare. By default vLLM 0.32 prepares the head too, and 0.35 never does."""
        if adapters:
            # vLLM pads matrices that are too small and passes over layers that it lacks, without a word.
            shapes = _linear_shapes(spec)
            for adapter in adapters:
                adapter.check_fit(shapes)
        self._requests = {
            name: LoRARequest(lora_name=name, lora_int_id=number, lora_path=str(path))
            for number, (name, path) in enumerate(spec.adapters.items(), start=1)
        }

    async def load_into(self, engine: AsyncLLM) -> None:
        """Otherwise vLLM reads an adapter in the middle of a step, and dies if it cannot."""
        for name, request in self._requests.items():
            try:
                await engine.add_lora(request)
            except Exception as error:
                reason = " ".join(str(error).split())[:300]
                raise ModelLoadError(f"vLLM cannot load the adapter {name!r} ({reason}): use --backend pt.") from error

    def named(self, name: str | None) -> LoRARequest | None:
        if name is not None and name not in self._requests:
            raise NotFoundError(f"There is no adapter named {name!r}.")
        return None if name is None else self._requests[name]


def _rank(adapter: Adapter) -> int:
    if adapter.lora is None:
        message = f"Adapter {adapter.name!r} is not a plain LoRA, which is all that vLLM runs: use --backend pt."
        raise UnsupportedError(message, param="adapter_map")
    return max(len(pair.a) for pair in adapter.lora.values())


def _linear_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    from openllm.runners.pytorch.lora import linear_shapes
    from openllm.runners.pytorch.model import read_config

    config = read_config(spec.files.path, trust_remote_code=spec.trust_remote_code)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=spec.trust_remote_code)
    return linear_shapes(model)
