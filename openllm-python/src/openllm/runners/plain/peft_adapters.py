"""Load any PEFT adapter onto a module tree of its own, so that nothing of it can reach another request."""

import contextlib
from collections.abc import Iterator

import peft
import torch
from transformers import PreTrainedModel

from openllm.runners.plain.model import PlainModel
from openllm.runners.pytorch.clone import clone_sharing_weights
from openllm.runners.pytorch.lora import can_pack, linear_shapes
from openllm.runners.pytorch.model import one_line
from openllm.runners.pytorch.quantized_linear import QuantizedLinear, has_quantized_linears
from openllm.weights.adapters import Adapter
from openllm_core.exceptions import UnsupportedError


def load_adapted(model: PreTrainedModel, adapter: Adapter, *, coarse: bool) -> PlainModel:
    adapted = adapt(model, adapter)
    is_prompt = adapted.active_peft_config.is_prompt_learning
    with _fitting(adapter):
        return PlainModel(
            adapted.get_base_model(),
            coarse=coarse,
            adapted=adapted,
            num_virtual_tokens=adapter.config["num_virtual_tokens"] if is_prompt else 0,
            # An activated LoRA looks for its invocation in the whole sequence, at every pass.
            use_cache=not adapter.config.get("alora_invocation_tokens"),
        )


def adapt(model: PreTrainedModel, adapter: Adapter) -> peft.PeftModel:
    _check_fit(model, adapter)
    saved_shapes = set(adapter.weight_shapes.values())

    def may_be_overwritten(weight: torch.Tensor) -> bool:
        # PEFT copies saved biases and embeddings into the base. It renames keys on the way, so go by the shape.
        return adapter.rewrites_base or tuple(weight.shape) in saved_shapes

    with _fitting(adapter):
        adapted = peft.PeftModel.from_pretrained(
            clone_sharing_weights(model, may_be_overwritten),
            adapter.path,
            config=peft.PeftConfig.from_peft_type(**adapter.config),
            torch_device=str(model.device),
            strict_adapter_check="error",
        )
    if any(isinstance(module, QuantizedLinear) and module.is_overwritten for module in adapted.modules()):
        raise _needs_real_weights(adapter)
    return adapted


@contextlib.contextmanager
def _fitting(adapter: Adapter) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        raise adapter.misfit(one_line(error).rstrip(".")) from error


def _needs_real_weights(adapter: Adapter) -> UnsupportedError:
    cure = "Omit --quantize, and give a checkpoint that is not quantised."
    message = f"Adapter {adapter.name!r} reads or replaces weights that are quantised. {cure}"
    return UnsupportedError(message, param="quantize")


def _check_fit(model: PreTrainedModel, adapter: Adapter) -> None:
    """What PEFT would accept, or would refuse at great length."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [name for name, module in model.named_modules() if module is embeddings or module is head]
    adapter.check_vocabulary(tables, *embeddings.get_parameter("weight").shape)
    if has_quantized_linears(model) and (adapter.rewrites_base or adapter.config.get("use_dora")):
        raise _needs_real_weights(adapter)
    if can_pack(model, adapter):
        adapter.check_fit(linear_shapes(model))
    if adapter.type == "prefix_tuning":
        num_layers = model.config.get_text_config().num_hidden_layers
        if adapter.config["num_layers"] != num_layers:
            raise adapter.misfit(f"it has prefixes for {adapter.config['num_layers']} layers, not {num_layers}")
