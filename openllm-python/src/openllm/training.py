"""Attach a trainable PEFT adapter to a model. The training loop is the user's, or their trainer's."""

from typing import Any

from openllm_core.exceptions import UnsupportedError, ValidationError
from openllm_core.fine_tune import FineTuneConfig


def prepare_for_training(model: Any, tokenizer: Any, fine_tune_config: FineTuneConfig) -> tuple[Any, Any]:
    """Return a PEFT model in which only the adapter learns, and a tokenizer that can pad. It alters both."""
    config = fine_tune_config.to_peft_config()  # First, as it says how to install PEFT.

    import peft

    from openllm.runners.pytorch.model import one_line
    from openllm.runners.pytorch.quantized_linear import has_quantized_linears

    if has_quantized_linears(model):
        raise UnsupportedError("No gradient passes through quantised weights: train on the unquantised model.")
    if getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False):
        # Prefix tuning is a cache, which gradient checkpointing would switch off.
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=not config.is_prompt_learning)
    try:
        adapted = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        message = f"Cannot attach {fine_tune_config.adapter_type} to this model: {one_line(error)}"
        raise ValidationError(message, param="adapter_type") from error
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return adapted.train(not fine_tune_config.inference_mode), tokenizer
