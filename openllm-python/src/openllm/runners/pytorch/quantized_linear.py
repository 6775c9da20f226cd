"""Our int8 and int4 products as a stand-in for `nn.Linear`, so that any transformers model gains them on a CPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from openllm.kernels.formats import LAYOUTS
from openllm.kernels.matrix import Matrix, padded
from openllm.kernels.products import SPARE_ROWS, multiply, record_of
from openllm.kernels.quantize import BITS, HEAD_BITS, can_quantize, pack_quantized
from openllm.kernels.team import Team
from openllm.machine.cpus import usable_cpus
from openllm.store.contents import new_hash
from openllm.weights.packed_file import Entry, PackedFile, matrix_entries, slabs_of
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

# A mixture's router is tiny, and a rounding error there picks another expert.
_ROUTERS = ("gate", "router")


class IntegerProduct:
    """Multiplies by one packed matrix. Copies of a module share it."""

    def __init__(self, matrix: Matrix, team: Team) -> None:
        self._matrix, self._record, self._team = matrix, record_of(matrix), team

    def __deepcopy__(self, memo: Any) -> "IntegerProduct":
        return self

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        depth, width = self._matrix.depth, self._matrix.width
        rows = padded(x.detach().float().contiguous().numpy(), 1, depth)
        out, scratch = np.empty((len(x), width), np.float32), np.empty((len(x) + SPARE_ROWS, 2 * depth), np.float32)
        if self._matrix.format not in LAYOUTS:  # Its tiles read the rows themselves, and past the last.
            rows = np.pad(rows, [(0, SPARE_ROWS), (0, 0)])
        self._team.run(multiply, self._record, rows, out, scratch)
        return torch.from_numpy(out)


def placeholder(shape: torch.Size) -> torch.Tensor:
    """NaNs that take no memory."""
    return torch.tensor(torch.nan).expand(shape)


class QuantizedLinear(torch.nn.Linear):
    """For inference only. `weight` is a placeholder: PEFT reads its shape and type."""

    def __init__(self, product: IntegerProduct, shape: torch.Size, bias: torch.nn.Parameter | None) -> None:
        super().__init__(shape[1], shape[0], bias=False, device="meta")
        self.weight = torch.nn.Parameter(placeholder(shape), requires_grad=False)
        self.register_parameter("bias", bias)
        self.product = product

    @property
    def is_overwritten(self) -> bool:
        """Whether real numbers were loaded into `weight`, which `forward` would ignore."""
        return not self.weight[0, 0].isnan()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        out = self.product(input.reshape(-1, self.in_features))[:, : self.out_features]
        out = out.contiguous() if self.bias is None else out + self.bias
        return out.view(*input.shape[:-1], self.out_features)


def has_quantized_linears(model: torch.nn.Module) -> bool:
    return any(isinstance(module, QuantizedLinear) for module in model.modules())


def quantize_linears(model: PreTrainedModel, files: ModelFiles, config: EngineConfig) -> None:
    """Whatever is not quantised becomes float32, so the model may come in its stored type, which takes less memory."""
    bits, head = BITS[str(config.quantize)], model.get_output_embeddings()
    called, logits = _called_linears(model)
    names = [name for name in called if can_quantize(_slabs(model.get_submodule(name)))]

    def entries() -> Iterator[Entry]:
        for name in names:
            module = model.get_submodule(name)
            own_bits = HEAD_BITS if module is head else bits
            yield from matrix_entries(name, (pack_quantized(slab, own_bits) for slab in _slabs(module)))

    # A hook or a loader's option may have changed the weights, so the checkpoint alone does not name them.
    file = PackedFile(files.cache_dir, f"linear-{config.quantize}-{_checksum(model, names)}", entries, files.reading)
    team = Team(config.threads or usable_cpus())
    for name in names:
        module = model.get_submodule(name)
        weight, bias = weight_of(module), getattr(module, "bias", None)
        model.set_submodule(name, QuantizedLinear(IntegerProduct(file.matrix(name), team), weight.shape, bias))
    model.float()
    model.config.dtype = torch.float32
    # A model that was broken before fails as it would unquantised.
    if probe(model).isnan().any() and logits.isfinite().all():
        message = f"{type(model).__name__} reads its weights directly, so it cannot be quantised. Omit --quantize."
        raise UnsupportedError(message, param="quantize")


def _slabs(module: torch.nn.Module) -> Iterator[NDArray[np.float32]]:
    weight = weight_of(module)
    return (weight[rows.start : rows.stop].float().numpy() for rows in slabs_of(range(len(weight)), weight.shape[1]))


def _called_linears(model: PreTrainedModel) -> tuple[list[str], torch.Tensor]:
    """The layers that a trial calls, and its logits.

    Some models multiply by a layer's weight without calling the layer. Such layers must stay as they are.
    """
    called: dict[str, None] = {}
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: called.setdefault(name))
        for name, module in model.named_modules()
        if is_plain_linear(module) and name.rpartition(".")[2] not in _ROUTERS
    ]
    logits = probe(model)
    for hook in hooks:
        hook.remove()
    return list(called), logits


def is_plain_linear(module: torch.nn.Module) -> bool:
    # Any other subclass may compute something else, as Baichuan's normalised head does.
    return type(module) in (torch.nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


@torch.inference_mode()
def probe(model: PreTrainedModel) -> torch.Tensor:
    tokens = torch.arange(3)[None]
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    logits: torch.Tensor = model.eval()(input_ids=tokens, **decoder).logits
    return logits


def weight_of(module: torch.nn.Module) -> torch.Tensor:
    """As [output, input]."""
    weight = module.get_parameter("weight").detach()
    return weight.T if isinstance(module, Conv1D) else weight


def _checksum(model: PreTrainedModel, names: list[str]) -> str:
    digest = new_hash()
    for name in names:
        weight = model.get_parameter(f"{name}.weight").detach().contiguous()
        digest.update(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
        digest.update(weight.view(torch.uint8).numpy().data)
    return digest.hexdigest()
